"""Reads the autoencoders that other libraries write."""
