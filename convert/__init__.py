"""Checkpoints in and out, and the check of a port against PyTorch."""

from convert.checkpoints import load, outline, save
from convert.parity import verify

__all__ = ["load", "outline", "save", "verify"]
