"""Edits whose arrays are fitted to an objective, and the controls that they must beat."""
