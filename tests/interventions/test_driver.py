"""The order in which the driver launches, fetches and stores chunks, on one host or several."""

import types

import pytest

from interventions.running import driver


@pytest.mark.parametrize(
    ("several", "order"),
    [
        (False, "launch1 launch2 fetch1 store1 launch3 fetch2 store2 fetch3 store3"),
        (True, "launch1 fetch1 launch2 store1 fetch2 launch3 store2 fetch3 store3"),
    ],
)
def test_rows_are_stored_while_the_next_chunk_runs(several, order, monkeypatch):
    events = []

    def launch():
        for number in (1, 2, 3):
            events.append(f"launch{number}")
            yield number, 1

    def fetch(chunk):
        events.extend([f"fetch{chunk[0]}"] if chunk else [])
        return chunk

    monkeypatch.setattr(driver.hosts, "fetch", fetch)
    for number, _ in driver._one_behind(launch(), types.SimpleNamespace(several=several, any=bool)):
        events.append(f"store{number}")
    assert events == order.split()


def test_a_process_whose_launch_fails_agrees_as_often_as_the_others():
    def agreements(launches, fails):
        flags = []

        def launch():
            yield from [(1, 1)] * launches
            if fails:
                raise MemoryError

        def agree(flag):
            flags.append(flag)
            return len(flags) == 3

        with pytest.raises(driver._OutOfMemoryError):
            list(driver._one_behind(launch(), types.SimpleNamespace(several=True, any=agree)))
        return flags

    assert agreements(1, fails=True) == [False, False, True]
    assert agreements(5, fails=False) == [False, False, False]
