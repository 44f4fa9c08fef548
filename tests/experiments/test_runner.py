"""The study runner, on a suite that needs no model: it is all that a further study has to write."""

import dataclasses
import typing

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from experiments.cli import main
from experiments.hrm import command
from experiments.output import files, folders
from experiments.rhyme import flags, suite
from experiments.study import registry, runner, tables
from experiments.study.cache import Cache
from experiments.study.points import change
from experiments.study.suite import Results, Study, Suite
from experiments.study.verdicts import Claim, conclude

RIGHT = np.random.default_rng(0).random((12, 3)) < [0.9, 0.1, 0.5]


def swept():
    values = {
        "right": (("example", "condition"), RIGHT[:, 1:]),
        "baseline_right": ("example", RIGHT[:, 0]),
    }
    labels = {"edit": ["zero", "zero"], "layer": np.array([3, "all"], object), "token": ["3", "a"]}
    coords = {name: ("condition", x) for name, x in labels.items()}
    return xr.Dataset(values, coords | {"word": ("example", list("aaaaaaaaabcd"))})


@dataclasses.dataclass
class Bench:
    cache: Cache = dataclasses.field(default_factory=Cache)
    runs: int = 0

    def inputs(self, study):
        return {"about": xr.Dataset(attrs={"task": "toy"})}


def run(bench):
    bench.runs += 1
    return Results({"zeroed": swept()})


def report(stored):
    claim = Claim("Zeroing hurts.", {"": change(stored["zeroed"], "right", layer=3)}, below=0)
    return conclude("Zeroing", [stored["about"].task], [claim], [])


def broken(bench):
    raise RuntimeError("out of luck")


class Toy(Suite):
    title = "Toy"
    studies: typing.ClassVar = {
        "broken": Study(broken, report),
        "zeroed": Study(run, report, "zeroed"),
        "vital": Study(broken, report, required=True),
    }


def run_toy(folder, names, bench, stored=None):
    manifest = folders.describe({"command": "toy"}, {"model": "toy", "data": "toy"})
    return runner.run(Toy(), names, bench, folder, manifest, stored)


def test_a_suite_goes_on_after_a_failure_and_is_reported_again_from_its_files(tmp_path):
    outcome = run_toy(tmp_path, ["broken", "zeroed"], bench := Bench())
    assert outcome.failed
    assert outcome.report.table.Finding.tolist() == ["It failed: RuntimeError: out of luck", "toy"]
    verdicts = pd.read_csv(tmp_path / "verdicts.csv")
    assert verdicts["mean"].item() == pytest.approx(100 * (RIGHT[:, 1].mean() - RIGHT[:, 0].mean()))

    stored = files.read_results(tmp_path)
    xr.testing.assert_equal(stored["zeroed"], swept())
    assert stored["zeroed"].token.values.tolist() == ["3", "a"]
    assert not run_toy(tmp_path, ["zeroed"], bench, stored).failed
    assert bench.runs == 1
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "verdicts.csv"), verdicts)


def test_a_required_study_ends_the_run_and_what_came_before_is_kept(tmp_path):
    with pytest.raises(RuntimeError):
        run_toy(tmp_path, ["zeroed", "vital"], Bench())
    assert "The run had not yet reached vital." in (tmp_path / "report.html").read_text()
    assert len(pd.read_csv(tmp_path / "results.csv")) == RIGHT.size


def test_a_group_opens_though_a_label_of_its_is_a_dimension_of_the_root(tmp_path):
    root = xr.Dataset({"x": ("step", [1, 2])}, {"step": [0, 1]})
    other = xr.Dataset({"x": ("example", [3])}, {"step": "all"})
    files.write_results(tmp_path, {"root": root, "other": other}, *[pd.DataFrame()] * 2, {})
    found = files.read_results(tmp_path)["other"]
    assert (found.x.item(), found.step) == (3, "all")


def test_tables_describe_every_example_and_average_by_the_unit():
    scores = xr.Dataset({"rank": (("example", "k"), np.arange(4).reshape(2, 2))}, {"k": [1, 2]})
    parts = {"zeroed": swept().assign_attrs(unit="word"), "scores": scores}
    rows, summary = tables.of(parts, name_parts=True)
    unedited = rows.query("part == 'zeroed' and edit == 'none'")
    assert "".join(unedited.word) == "aaaaaaaaabcd"
    assert rows.query("part == 'scores'").to_csv(columns=["k", "rank"], index=False).split() == [
        *("k,rank", "1,0", "1,2", "2,1", "2,3")
    ]
    by_word = [RIGHT[:9].mean(0), *RIGHT[9:]]
    own = summary.query("part == 'zeroed'")
    np.testing.assert_allclose(own["mean"], np.mean(by_word, 0))
    assert own.examples.tolist() == [4, 4, 4]


def test_the_command_offers_every_study_that_there_is():
    assert registry.BY_NAME["all"].names == ("all", *command.STUDIES)
    assert typing.get_args(flags.Part) == tuple(suite.PARTS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("freeze --samples 2", "--samples does not apply to study freeze"),
        ("rhyme --sae a", "--sae does not apply to study rhyme"),
        ("rhyme --pairs missing.csv", "Cannot read missing.csv"),
        ("rhyme --rescore . --compare .", "--compare does not apply to --rescore"),
    ],
)
def test_a_study_refuses_what_it_would_ignore(arguments, message, capsys):
    assert main(["study", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
