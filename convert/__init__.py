"""Checkpoints in and out, and the check of a port against PyTorch."""

from convert.checkpoints import load, outline, save, task_of
from convert.parity import verify
from convert.several import load_each

__all__ = ["load", "load_each", "outline", "save", "task_of", "verify"]
