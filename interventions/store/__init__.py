"""A sweep on disk: its fingerprint, its finished chunks, and its streamed records."""

from interventions.store.folders import Out, Shelf

__all__ = ["Out", "Shelf"]
