"""What a study provides to the runner, and what a suite of them does."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import xarray as xr

import analysis
from experiments.output.report import Report, Section
from experiments.study.cache import Cache

Datasets: TypeAlias = Mapping[str, xr.Dataset]


class CannotRunError(Exception):
    """A study has nothing to measure on this model or data. The report gives the reason."""


@dataclasses.dataclass(frozen=True)
class Results:
    """What a study computed.

    Attributes:
        datasets: For `results.nc`. The first is its root, and the others are groups by name.
        tabulated: What the CSV files show, if not all those. Each is a sweep, or scores by example.
        fitted: Each is saved in a file of its own.
    """

    datasets: Datasets
    tabulated: Datasets = dataclasses.field(default_factory=dict)
    fitted: Mapping[str, analysis.Probes | analysis.Autoencoder] = dataclasses.field(
        default_factory=dict
    )

    @classmethod
    def of(cls, tabulated: Datasets, **others: xr.Dataset) -> "Results":
        """Returns datasets for the CSV files, and others that are only stored."""
        return cls({**tabulated, **others}, tabulated)

    def joined(self, other: "Results") -> "Results":
        """Returns these and some more."""
        return Results(
            {**self.datasets, **other.datasets},
            {**self.tabulated, **other.tabulated},
            {**self.fitted, **other.fitted},
        )


class Bench(Protocol):
    """The model and data that a suite's studies run on. The runner gives it its `cache`."""

    cache: Cache

    def inputs(self, study: str) -> Datasets:
        """Returns what a study's report needs to know of the data, to store with its results."""


class Study(NamedTuple):
    """One experiment.

    Attributes:
        run: Takes the bench.
        report: Takes the suite's `view` of the stored datasets.
        dataset: One of its results. A folder that already has it does not run the study again.
        required: The others mean nothing without it, so if it fails the run ends.
    """

    run: Callable[[Any], Results]
    report: Callable[[Any], Report]
    dataset: str | None = None
    required: bool = False


class Suite:
    """The studies of one paper, and how they are written up together.

    A subclass gives `title` and `studies`. All else has a default.

    Attributes:
        noun: What one of the studies is called, in the terminal and in `verdicts.csv`.
        subfolders: Each study has an output folder of its own, with its figures as files.
            Otherwise they share one.
    """

    title: ClassVar[str]
    studies: ClassVar[Mapping[str, Study]]
    noun: ClassVar[str] = "part"
    subfolders: ClassVar[bool] = False

    def stored_in(self, datasets: Datasets) -> list[str]:
        """Returns the studies whose results are among some datasets."""
        return [name for name, study in self.studies.items() if study.dataset in datasets]

    def view(self, datasets: Datasets) -> Any:
        """Returns stored datasets as the reports take them."""
        return datasets

    def tabulated(self, results: Results) -> Datasets:
        """Returns what the CSV files show."""
        by_example = {name: x for name, x in results.datasets.items() if "example" in x.dims}
        return results.tabulated or by_example

    def notes(self) -> list[str]:
        """Says how to read a report: first what is studied, then how claims are judged."""
        return []

    def introduce(
        self, datasets: Datasets, reports: Mapping[str, Report]
    ) -> tuple[list[str], list[Section]]:
        """Returns the findings and sections that open the overview."""
        return [], []

    def describe(self, name: str, report: Report) -> dict[str, str]:
        """Returns a study's row in the overview's table."""
        return {"Finding": report.findings[0]}
