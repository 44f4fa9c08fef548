"""Sweeps of a causal model that compute only the tokens and steps that an edit can change."""
