"""The functions that users call to run a model."""
