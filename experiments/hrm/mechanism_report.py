"""The report of the mechanism study."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import analysis
from analysis import Ratio
from analysis.effects.claims import Sample
from analysis.statistics import PERCENT, UNBOUNDED
from experiments.hrm import setting
from experiments.hrm.figures import dots
from experiments.hrm.mechanism import NEURONS, PLANTED, RANK, STACKS
from experiments.hrm.view import View
from experiments.output.report import Report, Section
from experiments.output.wording import shown
from experiments.study.verdicts import Claim, conclude
from hrm_jax.sudoku.board import UNIT_KINDS
from hrm_jax.sudoku.rules import SHARES_UNIT

_CIRCUIT, _DRAWN = 40, 24
_SCORES = {
    "success": "The cell and its peers (%)",
    "cell_set": "The cell (%)",
    "followed": "Other cells that differ (%)",
    "solved": "The whole solution (%)",
}
_SHARE: dict[str, Any] = {"within": UNBOUNDED, "digits": 0}


class _Model:
    """One model's datasets. An edit's effect is the percentage of a pair's gap that it closes."""

    def __init__(self, view: View, prefix: str = "") -> None:
        self.has = lambda name: prefix + name in view.datasets
        self.get = lambda name: view[prefix + name]
        self.pairs = self.get("pairs")
        self.gap = self.get("heads").baseline_margin.values - self.pairs.corrupt_margin.values

    def effects(self, name: str) -> dict[str, np.ndarray]:
        """Returns each condition's fall in the margin, by pair."""
        result = self.get(name)
        fall = (result.baseline_margin - result.margin).transpose(..., "example")
        if name == "heads":
            heads = fall.stack(both=("site", "head")).transpose("both", ...)
            return {f"{x.site.item()[0]}, head {x['head'].item()}": x.values for x in heads}
        return dict(zip(map(str, result.edit.values), fall.values, strict=True))

    def share(self, effect: np.ndarray, unit: int | None = None) -> Ratio:
        """Returns an effect as a percentage of the gap, in all pairs or in one kind of unit."""
        own = slice(None) if unit is None else self.pairs.unit.values == unit
        return Ratio(100 * effect[own], self.gap[own])

    def specialists(self) -> dict[str, Sample]:
        """For each kind of unit: its best head's effect there, less that in other pairs.

        The head is chosen on every other pair, and measured on the rest.
        """
        effects, unit = self.effects("heads"), self.pairs.unit.values
        chooses, found = np.arange(len(unit)) % 2 == 0, dict[str, Sample]()
        scale = 100 / (abs(self.gap.mean()) or 1)
        for number, kind in enumerate(UNIT_KINDS):
            own = unit == number
            best = max(effects, key=lambda head: effects[head][own & chooses].sum())
            values = scale * effects[best]
            found[f"{kind} ({best})"] = analysis.Groups(
                values[own & ~chooses], values[~own & ~chooses]
            )
        return found

    def setting(self, edit: str, metric: str = "success") -> np.ndarray:
        """Returns a score of one way to set a digit, in percent."""
        result = self.get("setting")
        return 100.0 * result[metric].isel(condition=list(result.edit.values).index(edit)).values

    def best_probe(self) -> np.ndarray:
        """Returns the success of the probe's directions, at the length that suits them best."""
        return max(map(self.setting, setting.PROBES), key=np.mean)


def report(view: View) -> Report:
    """Tests which parts rule a digit out, and whether an edit can put one in."""
    ours = _Model(view)
    claims = _claims(ours)
    sections = [
        _setting(ours),
        _heads(ours),
        _attention(ours),
        _attribution(ours),
        _neurons_and_subspaces(ours),
        *([_circuit(ours)] if ours.has("circuits") else []),
    ]
    finding = (
        f"On {len(ours.gap):,} held-out pairs, one given puts its digit {ours.gap.mean():.2f} "
        "further behind in a cell's log-probabilities after the first step. Effects are "
        "percentages of that gap."
    )
    findings = [finding]
    if PLANTED + "pairs" in view.datasets:
        claims += _planted_claims(_Model(view, PLANTED))
        bases = view[PLANTED + "bases"]
        inside = (bases.basis.sel(state="z_L").values @ bases.ruled_out.values.T) ** 2
        findings.append(
            "In the planted model, three heads copy the digits of a cell's units, and nine neurons "
            f"rule them out. The learned subspace holds {inside.sum() / RANK:.0%} of the planted "
            f"one, where a random one would hold {RANK / bases.sizes['width']:.0%}."
        )
    return conclude("The mechanism", findings, claims, sections)


def _claims(ours: _Model) -> list[Claim]:
    neurons, subspaces = ours.effects("neurons"), ours.effects("subspaces")
    learned = ours.setting(setting.LEARNED)
    return [
        Claim(
            "A given rules its digit out of a peer in the first step (log-probability).",
            {"": ours.gap},
            above=1,
            within=UNBOUNDED,
            digits=2,
        ),
        Claim(
            "Rows, columns and boxes each have a head that matters more for them (%).",
            ours.specialists(),
            above=10,
            **_SHARE,
        ),
        Claim(
            f"{NEURONS} neurons chosen for the digit do more than those of another digit (%).",
            {"": ours.share(neurons["its digit's"] - neurons["the next digit's"])},
            above=10,
            **_SHARE,
        ),
        Claim(
            f"{_CIRCUIT} edges carry most of the gap (%).",
            {"": _kept(ours, "absolute")},
            above=50,
            **_SHARE,
        ),
        Claim(
            f"A subspace of z_L of rank {RANK} carries over half of it to the answer (%).",
            {"": ours.share(subspaces["z_L, learned"])},
            above=50,
            **_SHARE,
        ),
        Claim(
            "It carries more than such a subspace of z_H (%).",
            {"": ours.share(subspaces["z_L, learned"] - subspaces["z_H, learned"])},
            above=10,
            **_SHARE,
        ),
        Claim(
            "A learned edit of rank 9 sets a blank, and its peers change accordingly (%).",
            {"": learned},
            above=80,
            within=PERCENT,
        ),
        Claim(
            "It succeeds more often than the probe's directions at their best length (points).",
            {"": learned - ours.best_probe()},
            above=0,
        ),
        Claim(
            "It is within 10 points of writing the digit as a given.",
            {"": learned - ours.setting(setting.GIVEN)},
            above=-10,
        ),
    ]


def _kept(model: _Model, ranking: str) -> Sample:
    if not model.has("circuits") or _CIRCUIT not in (curve := model.get("circuits")).edges:
        return "there is no such circuit"
    own = curve.objective.sel(ranking=ranking).isel(
        {curve.edges.dims[0]: curve.edges.values.tolist().index(_CIRCUIT)}
    )
    return Ratio(100 * (own - curve.empty).values, (curve.full - curve.empty).values)


def _planted_claims(known: _Model) -> list[Claim]:
    heads = known.effects("heads")
    scores = known.get("ranking").score.sel(stack="L", digit=known.pairs.digit.values)
    # A digit that none of the choosing pairs rules out has no ranking.
    scores = scores.isel(digit=scores.values.any(1))
    cosines = known.get("vectors").learned.values @ known.get("vectors").planted.values.T
    return [
        Claim(
            "Planted model: each unit's own head is found (%).",
            {x: known.share(heads[f"L, head {n}"], n) for n, x in enumerate(UNIT_KINDS)},
            above=80,
            **_SHARE,
        ),
        Claim(
            "Planted model: each digit's own neuron ranks first (% of pairs).",
            {"": 100.0 * (scores.argmax("neuron") == scores.digit - 1).values},
            above=80,
            within=PERCENT,
        ),
        Claim(
            "Planted model: the learned subspace of z_L carries the gap (%).",
            {"": known.share(known.effects("subspaces")["z_L, learned"])},
            above=50,
            **_SHARE,
        ),
        Claim(
            "Planted model: each digit's learned vector is nearest to its own (%; chance is 11).",
            {"": 100.0 * (cosines.argmax(1) == np.arange(9))},
            above=11.1,
            within=PERCENT,
        ),
    ]


def _estimates(samples: Mapping[str, Sample]) -> dict[str, analysis.Estimate]:
    rows = analysis.compare(samples, tests=1)
    return {
        str(name): analysis.Estimate(*row[["mean", "low", "high"]]) for name, row in rows.iterrows()
    }


def _setting(ours: _Model) -> Section:
    result = ours.get("setting")
    scores = {"no edit": {name: 100.0 * result[f"baseline_{name}"].values for name in _SCORES}}
    for edit in map(str, result.edit.values):
        scores[edit] = {name: ours.setting(edit, name) for name in _SCORES}
    rows = [
        {"Edit": edit}
        | {title: shown(own[name], within=PERCENT) for name, title in _SCORES.items()}
        for edit, own in scores.items()
    ]
    text = (
        f"In each of {result.sizes['example']:,} held-out puzzles, one blank decides between two "
        "solutions, and is to take a digit that the model would not answer by itself. One of nine "
        "vectors, each as long as a cell's state, is added to that cell's z_H after every update. "
        "It succeeds if the cell, and every peer in which the two solutions differ, end up as in "
        f"the chosen one. The vectors were learned on {setting.STEPS} steps of other puzzles."
    )
    estimates = {
        name: analysis.mean_interval(x["success"], within=PERCENT) for name, x in scores.items()
    }
    figure = dots({"Ours": estimates}, _SCORES["success"])
    return Section("Setting a digit", text, figure, table=pd.DataFrame(rows))


def _heads(ours: _Model) -> Section:
    effects = ours.effects("heads")
    panels = {
        f"Shared {kind}": _estimates({head: ours.share(x, unit) for head, x in effects.items()})
        for unit, kind in enumerate(UNIT_KINDS)
    }
    text = (
        "A pair differs in one given, which shares exactly one unit with the cell. One head's "
        "output at that cell is taken from the other puzzle, in all its layers and cycles of the "
        "first step."
    )
    return Section("Which head rules the digit out", text, dots(panels, "Gap closed (%)"))


def _attention(ours: _Model) -> Section:
    boards, cells = ours.get("boards"), ours.pairs.cell.values
    weights = {
        f"{stack}, head {head}": own.values
        for stack in STACKS
        for head, own in enumerate(boards.attention.sel(stack=stack).transpose("head", ...))
    }
    units = dict(zip(UNIT_KINDS, SHARES_UNIT[:, cells], strict=True))
    rows = [
        {"Head": head}
        | {
            f"On its {kind} (%)": shown(100 * (x * own).sum(1), within=PERCENT)
            for kind, own in units.items()
        }
        for head, x in weights.items()
    ]
    first = {head: x[0] for head, x in weights.items()}
    figure = analysis.plot_boards(
        first, "Attention", marks=boards.question.values, framed=cells[:1]
    )
    text = (
        "The framed cell's attention in the first held-out pair, averaged over the cycles of the "
        "first step. The table is over all pairs; even attention would put 10% on each unit."
    )
    return Section("Attention on the board", text, figure, table=pd.DataFrame(rows))


def _attribution(ours: _Model) -> Section:
    boards, first = ours.get("boards"), ours.pairs.isel(example=0)
    title = f"What rules {int(first.digit)} out"
    figure = analysis.plot_boards(
        {title: -boards.attribution.values},
        "Share in the margin",
        marks=boards.question.values,
        framed=[int(first.cell)],
    )
    row, column = np.add(divmod(int(first.source), 9), 1)
    text = (
        "For the same cell: the gradient's estimate of how far the digit would catch up if each "
        f"given were blank. By the rules, only that in row {row}, column {column} rules it out."
    )
    return Section("Attribution on the board", text, figure)


def _neurons_and_subspaces(ours: _Model) -> Section:
    effects = {f"neurons: {name}": x for name, x in ours.effects("neurons").items()}
    effects |= ours.effects("subspaces")
    estimates = _estimates({name: ours.share(x) for name, x in effects.items()})
    text = (
        f"At the cell alone. For each digit, {NEURONS} neurons of both stacks were chosen by "
        f"attribution. Subspaces of rank {RANK} were learned by DAS in the two states that enter "
        "the step's last update of z_H."
    )
    return Section("Neurons and subspaces", text, dots({"Ours": estimates}, "Gap closed (%)"))


def _circuit(ours: _Model) -> Section:
    curve: xr.Dataset = ours.get("circuits")
    random = [name for name in curve.ranking.values if name.startswith("random")]
    table = pd.DataFrame(
        {
            "Edges": curve.edges.values,
            "Best (%)": np.round(100 * curve.faithfulness.sel(ranking="absolute").values),
            "Random (%)": np.round(
                100 * curve.faithfulness.sel(ranking=random).mean("ranking").values
            ),
        }
    ).astype(int)
    scores = ours.get("edge_scores")
    text = (
        f"The strongest of the first step's {scores.sizes['edge']:,} edges, by EAP-IG. The table "
        "has the share of the gap that circuits keep on other pairs."
    )
    return Section("Edges", text, analysis.draw_circuit(scores, _DRAWN), table=table)
