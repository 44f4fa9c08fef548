"""Checks a model, data and edits against each other, and lays out the work. All on the host."""
