"""The parts of the rhyme study, and what the overview of one model's parts says."""

from collections.abc import Mapping

from analysis.rhymes import Rule
from experiments.output.report import Report, Section
from experiments.rhyme import (
    baseline,
    circuits,
    circuits_report,
    look_ahead,
    patching,
    patching_report,
    probes,
    steering,
    steering_report,
    synthetic,
)
from experiments.rhyme.view import MARGIN, View
from experiments.study.suite import Datasets, Results, Study, Suite
from experiments.study.verdicts import stated_rule

PARTS = {
    "baseline": Study(baseline.run, baseline.report, "baseline", required=True),
    "probes": Study(probes.run, probes.report, "probes"),
    "look-ahead": Study(look_ahead.run, look_ahead.report, "look_ahead"),
    "patching": Study(patching.run, patching_report.report, "patching"),
    "circuits": Study(circuits.run, circuits_report.report, "circuits"),
    "steering": Study(steering.run, steering_report.report, "steering"),
}
_NO_EVIDENCE = (
    "The model does not clearly rhyme above chance, so the rest of this report cannot be read as "
    "evidence about planning."
)


class RhymeSuite(Suite):
    """The parts, for the model of this name and under one rhyme rule."""

    title = "Where the rhyme is planned"
    studies = PARTS

    def __init__(self, model: str, rule: Rule) -> None:
        # One view serves all the parts, since scoring text is slow and it remembers its scores.
        self._view = View(model, rule)

    def view(self, datasets: Datasets) -> View:
        self._view.stored = datasets
        return self._view

    def tabulated(self, results: Results) -> Datasets:
        view = self.view(results.datasets)
        return {name: view.tabulated(name) for name in super().tabulated(results)}

    def notes(self) -> list[str]:
        scoring = "Any pronunciation counts. Repeating the word is an echo, not a rhyme."
        if self._view.rule.paper:
            scoring = (
                "Rhymes are scored by their rule: first pronunciations only, and an echo counts."
            )
        about = (
            "This follows Ma and Rui, 'Where's the Plan?' (arXiv 2605.07984). Figures marked Paper "
            f"are theirs, for the model of the same name and on their own couplets. {scoring}"
        )
        margin = f"Changes are in percentage points, and one of under {MARGIN:g} counts as none."
        return [about, stated_rule("example", margin)]

    def introduce(
        self, datasets: Datasets, reports: Mapping[str, Report]
    ) -> tuple[list[str], list[Section]]:
        findings = []
        if route := synthetic.MODELS.get(self._view.model):
            heads = " and ".join(f"L{wire.layer}H{wire.head}" for wire in synthetic.ROUTES[route])
            wiring = f"it was wired by hand, with a {route} route through {heads}"
            findings.append(f"This model is synthetic: {wiring}.")
        findings.append(reports["baseline"].findings[0])
        if not baseline.rhymes_above_chance(reports["baseline"]):
            findings.append(_NO_EVIDENCE)
        pairs = datasets["pairs"].to_dataframe()
        unaligned = pairs[pairs.fault != ""]
        aligned = len(pairs) - len(unaligned)
        findings.append(f"The tokenizer aligns {aligned} of {len(pairs)} pairs.")
        if unaligned.empty:
            return findings, []
        table = unaligned.set_axis(["Pair", "First line", "Corrupt word", "Why"], axis=1)
        text = "Patching and circuits leave these out."
        return findings, [Section("Pairs that could not be aligned", text, table=table)]
