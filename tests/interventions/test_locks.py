"""Where flock is missing or sees one host only, a dead run's lock lapses and a live one's holds."""

import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import interventions as iv
from interventions.store import locks
from interventions.store.folders import write_whole
from tests import file_systems

pytestmark = pytest.mark.filterwarnings("ignore:.*may have been killed")


@pytest.fixture(autouse=True, params=[file_systems.lustre, file_systems.bucket])
def file_system(request, monkeypatch):
    request.param(monkeypatch)
    monkeypatch.setattr(locks, "_RENEW_SECONDS", 0.02)


def lock_briefly(folder):
    with locks.locked(folder):
        return [path.name for path in folder.glob(locks.LEASES)]


def test_a_live_run_keeps_others_out_but_not_itself(tmp_path):
    with ThreadPoolExecutor(1) as other:
        with locks.locked(tmp_path):
            lock_briefly(tmp_path)
            with pytest.raises(iv.InputError, match="Another run is writing"):
                other.submit(lock_briefly, tmp_path).result()
            write_whole(tmp_path / "rows", b"kept")
        other.submit(lock_briefly, tmp_path).result()
    assert not list(tmp_path.glob(locks.LEASES))


def test_a_run_killed_on_another_host_is_waited_out(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_EXPIRY_SECONDS", 0.1)
    (tmp_path / ".lock-elsewhere-12-ab-3").touch()
    # What version 0.1.0 left there.
    (tmp_path / ".lock").write_text("12\nelsewhere\n")
    began = time.monotonic()
    with pytest.warns(UserWarning, match="Waiting up to"):
        assert "elsewhere" not in str(lock_briefly(tmp_path))
    assert time.monotonic() - began >= 0.1


@pytest.mark.filterwarnings("error")
def test_a_run_killed_on_this_host_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "pid_exists", lambda pid: pid == os.getpid())
    (dead := tmp_path / f".lock-{locks._host()}-{os.getpid() + 1}-ab-3").touch()
    lock_briefly(tmp_path)
    assert not dead.exists()


def test_a_paused_run_that_lost_its_folder_writes_nothing_more(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_EXPIRY_SECONDS", 0.05)
    monkeypatch.setattr(locks._Lease, "keep_until", lambda *_: None)
    with locks.locked(tmp_path), ThreadPoolExecutor(1) as other:
        other.submit(lock_briefly, tmp_path).result()
        (tmp_path / "chunks").mkdir()
        with pytest.raises(iv.InputError, match="no longer holds"):
            write_whole(tmp_path / "chunks/rows", b"late")
    assert not list((tmp_path / "chunks").iterdir())


def test_runs_that_begin_together_never_overlap(tmp_path):
    inside, most, together = set(), [], threading.Barrier(6)

    def run(number):
        together.wait()
        with contextlib.suppress(iv.InputError), locks.locked(tmp_path):
            inside.add(number)
            time.sleep(0.005)
            most.append(len(inside))
            inside.remove(number)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(run, range(30)))
    assert set(most) == {1}
