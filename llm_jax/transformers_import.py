"""Imports transformers, which reads configs and tokenizers, when it is first needed.

It takes half a second to import, and several more if it finds PyTorch, which those do not need.
"""

import contextlib
import importlib
import os
import sys
from typing import Any

_QUIET = "TRANSFORMERS_NO_ADVISORY_WARNINGS"
_hides_torch = False


def hide_torch() -> None:
    """Has transformers run as it does where PyTorch is not installed.

    Its models then cannot be used in this process, so this is for a command and not a library.
    """
    global _hides_torch
    _hides_torch = True


def transformers() -> Any:
    """Returns the package."""
    with contextlib.ExitStack() as undo:
        if _hides_torch and not {"torch", "transformers"} & sys.modules.keys():
            # It looks once, as it is imported. Other libraries would trip over this None later.
            sys.modules["torch"] = None  # type: ignore[assignment]
            undo.callback(sys.modules.pop, "torch")
        if _QUIET not in os.environ:
            # It would announce that PyTorch is missing.
            os.environ[_QUIET] = "1"
            undo.callback(os.environ.pop, _QUIET)
        return importlib.import_module("transformers")
