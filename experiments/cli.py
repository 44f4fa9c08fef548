"""The entry point of `scanlens`."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import tyro

from experiments.arguments import Command


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. Returns 0, 1 if a check failed, or 2 after a mistake in the input."""
    choices: Any = Command
    command = tyro.cli(
        choices,
        prog="scanlens",
        description="Find out how models reason by editing their hidden states.",
        args=argv,
        config=(tyro.conf.FlagCreatePairsOff,),
    )
    # Imported only now, because JAX takes seconds to load.
    from experiments import commands
    from interventions import InputError

    try:
        return commands.run(command)
    except InputError as error:
        print(f"scanlens: {error}", file=sys.stderr)
    except BrokenPipeError:
        # The reader has all that it wants; keep Python from complaining as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        print(f"scanlens: {where}{error.strerror or error}.", file=sys.stderr)
    except KeyboardInterrupt:
        print("scanlens: interrupted.", file=sys.stderr)
        return 130
    return 2
