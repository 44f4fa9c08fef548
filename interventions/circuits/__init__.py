"""Edges between a model's parts: their scores, and runs that keep only some of them."""
