import gc
import os
from pathlib import Path

import jax
import pytest

import convert
from hrm_jax import sudoku
from interventions import InputError
from interventions.devices import sizing as devices
from tests import decoders
from tests.support import DATA

jax.config.update("jax_num_cpu_devices", 4)
# Simulated devices exist only on the CPU, so the tests run there even beside a GPU, unless
# `make parity` asks for another platform.
jax.config.update("jax_platforms", os.environ.get("SCANLENS_TEST_PLATFORMS", "cpu"))
# The commands would otherwise fill the user's cache, and hide compilations from the tests.
jax.config.update("jax_enable_compilation_cache", False)
# Tests have few examples, so more lanes on four devices would mostly run padding.
devices._MOST_ON_CPU = 4


@pytest.fixture(scope="module", autouse=True)
def room_to_compile():
    """Each compiled program holds memory maps, and Linux allows a process 65,530 of them."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_text().count("\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def trained():
    return convert.load(DATA / "hrm-trained")


@pytest.fixture(scope="session")
def puzzles():
    return sudoku.read(DATA / "hrm-trained" / "puzzles.csv")


@pytest.fixture
def compilations():
    """A list that grows by one name for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    return decoders.write_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def llama(llama_folder):
    return convert.load(llama_folder)


@pytest.fixture(scope="session")
def gemma_folder(tmp_path_factory):
    return decoders.write_checkpoint(tmp_path_factory.mktemp("gemma"), "gemma2")


@pytest.fixture(scope="session")
def gemma(gemma_folder):
    return convert.load(gemma_folder)


@pytest.fixture(scope="session")
def hooked(gemma_folder):
    """The same weights as `gemma`, in transformers."""
    pytest.importorskip("torch")
    return decoders.Hooked(gemma_folder)


@pytest.fixture(scope="session")
def smol():
    try:
        return convert.load(decoders.SMOL)
    except InputError as error:
        if "Could not get" not in str(error):
            raise
        pytest.skip("The hub cannot be reached.")
