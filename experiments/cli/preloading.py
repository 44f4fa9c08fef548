"""Imports what a report needs while the weights are read and hashed, which takes little Python."""

import contextlib
import importlib
import sys
import threading
import warnings
from collections.abc import Iterator

_FOR_REPORTS = (
    "analysis.figures.heatmaps",
    "matplotlib.backends.backend_svg",
    "scipy.special",
    "h5netcdf",
    "h5py",
)
# After each read or copy, the main thread waits this long for its turn. The default is 5 ms.
_SWITCH_SECONDS = 1e-4


@contextlib.contextmanager
def report_libraries() -> Iterator[None]:
    """Imports them in another thread during the block, and waits for that at its end."""
    failed = threading.Event()

    def import_all() -> None:
        for name in _FOR_REPORTS:
            # A broken library raises its error again where it is used.
            with contextlib.suppress(Exception):
                if not failed.is_set():
                    importlib.import_module(name)

    thread, interval = threading.Thread(target=import_all), sys.getswitchinterval()
    # Imports change the filters of warnings for a moment, and two threads could leave them so.
    with warnings.catch_warnings():
        sys.setswitchinterval(_SWITCH_SECONDS)
        thread.start()
        try:
            yield
        except BaseException:
            failed.set()
            raise
        finally:
            thread.join()
            sys.setswitchinterval(interval)
