"""Runs a study on an untrained twin of the model too, and judges each claim on both."""

import dataclasses
from collections.abc import Callable
from typing import Any

from experiments.output.report import Report
from experiments.study import verdicts
from experiments.study.suite import CannotRunError, Datasets, Results, Study

_PREFIX = "untrained_"
RULE = (
    "Every claim is also judged on an untrained twin: the same architecture with random weights, "
    "on fewer examples. A claim that would hold is uninformative if the twin's means lie in its "
    "range too, or a constant guess's do. The exception is a control that does not clearly meet "
    "the claim and is clearly short of the model. An untrained model has little to lose, so most "
    "claims that an edit changes nothing end as uninformative."
)


def with_twin(
    name: str, run: Callable[[Any], Results], report: Callable[[Datasets], Report]
) -> Study:
    """Returns a study whose twin's datasets are stored under names that start with `untrained_`.

    Its bench must have a `twin`, which is a bench too.
    """

    def run_both(bench: Any) -> Results:
        results, twin = run(bench), bench.twin
        try:
            theirs = {**run(twin).datasets, **twin.inputs(name)}
        except CannotRunError:
            return results
        return results.joined(Results({_PREFIX + part: x for part, x in theirs.items()}))

    def report_both(datasets: Datasets) -> Report:
        own = {part: x for part, x in datasets.items() if not part.startswith(_PREFIX)}
        theirs = {part.removeprefix(_PREFIX): x for part, x in datasets.items() if part not in own}
        found = report(own)
        if not theirs:
            lacking = "The untrained twin gave this study nothing to measure."
            return dataclasses.replace(found, findings=[*found.findings, lacking])
        return verdicts.beside_twin(found, report(theirs))

    return Study(run_both, report_both)
