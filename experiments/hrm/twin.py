"""Runs a study on an untrained twin of the model too, and judges each claim on both."""

import dataclasses
from collections.abc import Callable

from experiments.hrm.bench import Bench
from experiments.hrm.view import View
from experiments.output.report import Report
from experiments.study import verdicts
from experiments.study.suite import CannotRunError, Results, Study

_PREFIX = "untrained_"


def with_twin(
    name: str, run: Callable[[Bench], Results], report: Callable[[View], Report]
) -> Study:
    """Returns a study whose twin's datasets are stored under names that start with `untrained_`."""

    def run_both(bench: Bench) -> Results:
        results, twin = run(bench), bench.twin
        try:
            theirs = {**run(twin).datasets, **twin.inputs(name)}
        except CannotRunError:
            return results
        return results.joined(Results({_PREFIX + part: x for part, x in theirs.items()}))

    def report_both(view: View) -> Report:
        own = {part: x for part, x in view.datasets.items() if not part.startswith(_PREFIX)}
        theirs = {
            part.removeprefix(_PREFIX): x for part, x in view.datasets.items() if part not in own
        }
        found = report(View.of(own))
        if not theirs:
            lacking = "The untrained twin gave this study nothing to measure."
            return dataclasses.replace(found, findings=[*found.findings, lacking])
        return verdicts.beside_twin(found, report(View.of(theirs)))

    return Study(run_both, report_both)
