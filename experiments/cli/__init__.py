"""The entry point of `scanlens`."""

import contextlib
import errno
import gc
import os
import re
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import tyro

from experiments.cli import flags, signals
from experiments.cli.arguments import Circuit, Command, Demo, Merge, Patch, Study, Sweep, Train

_RESUMABLE = (Demo, Study, Patch, Circuit, Sweep, Merge, Train)
# Python looks for garbage after every 700 new objects by default. Imports make a million that last.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. Returns 0, 1 if a check failed, or 2 after a mistake in the input.

    Without `argv`, it takes the process's arguments, and treats the process as its own.
    """
    if argv is not None:
        return _parse_and_run(argv, owns_process=False)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        return _parse_and_run(sys.argv[1:], owns_process=True)
    finally:
        # Otherwise Python would spend longer taking every module apart than writing the results.
        gc.freeze()


def _parse_and_run(argv: Sequence[str], *, owns_process: bool) -> int:
    choices: Any = Command
    command = tyro.cli(
        choices,
        prog="scanlens",
        description="Find out how models reason by editing their hidden states.",
        args=argv,
        config=(tyro.conf.FlagCreatePairsOff,),
    )
    try:
        flags.check(command)
    except (flags.FlagError, OSError) as error:
        _complain(error)
        return 2
    with _command_line_behaviour():
        return _run(command, owns_process)


def _terminate(*_: object) -> None:
    raise signals.TerminatedError


@contextlib.contextmanager
def _command_line_behaviour() -> Iterator[None]:
    """Prints warnings without their source, and lets SIGTERM commit what is finished."""
    previous = signal.signal(signal.SIGTERM, _terminate)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _complain(message)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)


def _complain(message: object) -> None:
    print(f"scanlens: {message}", file=sys.stderr)


def _run(command: Command, owns_process: bool) -> int:
    again = " Run the same command again to go on." if isinstance(command, _RESUMABLE) else ""
    try:
        # Imported only now, because JAX takes seconds to load.
        from experiments.cli import cluster, dispatch
        from interventions import InputError
    except KeyboardInterrupt as stop:
        return _stopped(stop, "")
    try:
        return dispatch.run(command, owns_process=owns_process)
    except InputError as error:
        _complain(error)
        code = 2
    except BrokenPipeError:
        # The reader has all that it wants; keep Python from complaining as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 141
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        advice = f" Make room.{again}" if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        _complain(f"{where}{error.strerror or error}.{advice}")
        code = 2
    except KeyboardInterrupt as stop:
        code = _stopped(stop, again)
    except Exception as error:
        if not cluster.is_joined():
            raise
        # JAX reports a lost peer with a status in capitals.
        if not re.match(r"[A-Z_]+: ", str(error)):
            traceback.print_exc()
        cause = str(error).partition("\n")[0][:300]
        _complain(f"This process or another has failed, so all stop.{again} The error: {cause}")
        code = 1
    return cluster.abandon(code) if cluster.is_joined() else code


def _stopped(stop: KeyboardInterrupt, advice: str) -> int:
    terminated = isinstance(stop, signals.TerminatedError)
    _complain(f"{'terminated' if terminated else 'interrupted'}.{advice}")
    return 128 + (signal.SIGTERM if terminated else signal.SIGINT)
