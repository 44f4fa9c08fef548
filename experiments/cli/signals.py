"""Lets work that is told to stop reach a point where it can be saved. It imports nothing heavy."""

import contextlib
import signal
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from interventions.extend import Hosts

# Asking the other processes makes this one wait for its devices, so it is not done every time.
_CALLS_BETWEEN_ASKING = 10


class TerminatedError(KeyboardInterrupt):
    """SIGTERM, which is how a scheduler pre-empts a job."""


class Stop:
    """A request to stop, which every process obeys at the same point.

    Attributes:
        agreed: Whether `is_due` has said yes.
    """

    def __init__(self, hosts: "Hosts") -> None:
        self.agreed, self._hosts, self._calls = False, hosts, 0
        self._received: int | None = None

    def receive(self, number: int, _frame: object) -> None:
        """Notes a signal. A second Ctrl-C does not wait."""
        if number == self._received == signal.SIGINT:
            self.now()
        self._received = number

    def is_due(self) -> bool:
        """Says whether any process has had a signal. All must call this equally often."""
        self._calls += 1
        if not self._hosts.several or self._calls % _CALLS_BETWEEN_ASKING == 0:
            self.agreed = self._hosts.any(self._received is not None)
        return self.agreed

    def now(self) -> NoReturn:
        """Raises what the signal would have raised."""
        raise KeyboardInterrupt if self._received == signal.SIGINT else TerminatedError


@contextlib.contextmanager
def postponed(hosts: "Hosts") -> Iterator[Stop]:
    """Turns SIGTERM and Ctrl-C into a request, which the block must look for."""
    stop = Stop(hosts)
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGINT):
            # A shell has its background jobs ignore Ctrl-C.
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, stop.receive))
        yield stop
