"""Activations: how they are collected, where they came from, and how they are read from disk."""
