"""The manual's code runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from experiments.cli import main
from hrm_jax import sudoku
from tests.decoders import SMOL

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
CODE = {
    name: blocks
    for name, page in PAGES.items()
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", CODE)
@pytest.mark.slow
def test_the_code_runs(name, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace = {"__name__": "page"}
    if any(SMOL in block for block in CODE[name]):
        request.getfixturevalue("smol")
    for block in CODE[name]:
        exec(block, namespace)


@pytest.mark.slow
def test_the_sweep_files_are_valid(tmp_path, monkeypatch, llama_folder):
    monkeypatch.chdir(tmp_path)
    Path("puzzles.csv").write_text(sudoku.to_csv(sudoku.read("bundled", 2)))
    Path("pairs.jsonl").write_text('{"clean": "a", "corrupt": "b", "answer": [1], "foil": [2]}')
    blocks = re.findall(r"```toml\n(.*?)```", PAGES["sweep-files.md"].read_text(), re.DOTALL)
    assert len(blocks) == 3
    for block in blocks:
        Path("spec.toml").write_text(block.replace(SMOL, str(llama_folder)))
        assert main(["sweep", "spec.toml", "--dry-run"]) == 0


@pytest.mark.parametrize("name", PAGES)
def test_the_links_resolve(name):
    page = PAGES[name]
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]
            assert anchor in anchors, anchor
