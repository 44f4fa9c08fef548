"""The notebooks run in a real kernel, and show what they say."""

import os
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

from tests.decoders import SMOL

NOTEBOOKS = sorted((Path(__file__).parents[1] / "docs" / "notebooks").glob("*.ipynb"))
SHOWN = ["scanlens-boards", "23     3", "inconclusive", "each([4, 8, 16, 32, 64])"]
SHOWN += ["all the others", "at_loop"]


@pytest.mark.parametrize(
    ("path", "shown"), list(zip(NOTEBOOKS, SHOWN, strict=True)), ids=[p.stem for p in NOTEBOOKS]
)
@pytest.mark.slow
def test_it_runs(path, shown, tmp_path, request, monkeypatch):
    if SMOL in path.read_text():
        request.getfixturevalue("smol")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    for cell in notebook.cells:
        if "analysis.plot(" in cell.source:
            assert {"text/html", "image/png"} <= cell.outputs[-1].data.keys()
    assert shown in str([cell.get("outputs") for cell in notebook.cells])
