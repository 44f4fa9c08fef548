"""The report on the heads that path patching finds, beside the published ones."""

import json
from typing import Any

import pandas as pd
import xarray as xr

import analysis
from analysis.figures import of_estimates
from analysis.statistics import UNBOUNDED
from experiments.ioi import paper, paths
from experiments.ioi.bench import named, published
from experiments.output.report import Report, Section
from experiments.study.suite import Datasets
from experiments.study.verdicts import Claim, conclude

# The roles whose heads the paper shows to stand out from all others.
_RANKED = ("name mover", "negative mover", "S-inhibition")


def report(datasets: Datasets) -> Report:
    """Tests the published heads in the published model, and elsewhere those that were found."""
    result, is_published = datasets["paths"], bool(datasets["model"].attrs["is_published"])
    found = {role: list(map(tuple, x)) for role, x in json.loads(result.attrs["found"]).items()}
    tested: Any = paper.ROLES if is_published else found
    held_out = result.held_out.values.astype(bool)
    test, claims, rows, sections = result.isel(example=held_out), [], [], []
    for name in result.stage.values.tolist():
        effects, stage = test.effect.sel(stage=name), paths.STAGES[name]
        for role, sign in stage.finds.items():
            own = [x for x in tested[role] if effects.sel(layer=x[0], head=x[1]).notnull().all()]
            claims += _claims(datasets, role, sign, name, own, effects, test.logit_diff)
            rows.append({"Role": role, "Found": named(found[role])})
            rows[-1] |= {"Paper": named(paper.ROLES[role])} if is_published else {}
        place = paper.POSITIONS[next(iter(stage.finds))]
        shares = (100 * effects.mean("example") / test.logit_diff.mean()).dropna("layer")
        receivers = f" of {named(found[stage.role])}" if stage.role else ""
        text = (
            f"Each head gets its output on the sentence with other names, at {place}, along its "
            f"path to the {stage.input or 'logits'}{receivers}. Held-out sentences."
        )
        figure = of_estimates.matrices(
            {"": shares.values}, "head", "layer", "change in the logit difference (%)"
        )
        sections.append(Section(f"Paths to {name}", text, figure))
    attention = datasets["attention"].attention.isel(example=held_out)
    claims += [
        _attends(datasets, role, tested[role], attention) for role in paths.ATTENDS if role in found
    ]

    findings = [
        f"The strongest heads are {'; '.join(f'{role}: {named(x)}' for role, x in found.items())}."
    ]
    if is_published:
        same = sum(head in paper.ROLES[role] for role, heads in found.items() for head in heads)
        total = sum(map(len, found.values()))
        findings = [f"Of the {total} heads found, {same} have that role in the published circuit."]
    else:
        findings.append(
            "A role here names only the stage at which a head was found, after that of GPT-2's "
            "circuit. It does not show that the head works as GPT-2's does."
        )
    about = (
        f"Chosen on {int((~held_out).sum())} sentences, as many at each stage as the paper has. "
        f"The claims test {'the published' if is_published else 'these'} heads on "
        f"{held_out.sum()} others."
    )
    table = Section("The heads found", about, table=pd.DataFrame(rows))
    return conclude("From heads to paths", findings, claims, [table, *sections])


def _claims(
    datasets: Datasets,
    role: str,
    sign: int,
    stage: str,
    heads: list[paper.Head],
    effects: xr.DataArray,
    logit_diff: xr.DataArray,
) -> list[Claim]:
    """Returns the claim about the sign of a role's effects, and any about their rank."""

    def shares(baseline: xr.DataArray | float) -> dict[str, analysis.Ratio]:
        by_head = {named([x]): effects.sel(layer=x[0], head=x[1]) - baseline for x in heads}
        return {name: analysis.Ratio(100 * x, logit_diff) for name, x in by_head.items()}

    bound = {"above" if sign > 0 else "below": 0.0}
    common = {"within": UNBOUNDED, "paper": published(datasets, "yes"), **bound}
    verb, title = "raises" if sign > 0 else "lowers", role[0].upper() + role[1:]
    text = f"{title} heads: patching each one's path to {stage} {verb} the logit difference (%)"
    claims = [Claim(text, shares(0.0), **common)]  # type: ignore[arg-type]
    others = [x for x in paths.strongest(effects, sign, len(heads) + 1) if x not in heads]
    if role in _RANKED and others:
        rival = effects.sel(layer=others[0][0], head=others[0][1])
        text = f"{title} heads: each {verb} it more than the next head, {named(others[:1])}, does"
        claims.append(Claim(text, shares(rival), **common))  # type: ignore[arg-type]
    return claims


def _attends(
    datasets: Datasets, role: str, heads: list[paper.Head], attention: xr.DataArray
) -> Claim:
    name = paths.ATTENDS[role]
    own = sum(attention.sel(layer=layer, head=head, name=name) for layer, head in heads) / len(
        heads
    )
    return Claim(
        f"{role[0].upper()}{role[1:]} heads give {name} over a quarter of their attention",
        {"": own},
        above=0.25,
        within=(0, 1),
        paper=published(datasets, paper.ATTENTION[role]),
        digits=2,
    )
