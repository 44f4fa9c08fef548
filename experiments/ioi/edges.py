"""Circuits of edges, set up as in the benchmark MIB: after a BOS, and with IO in place of S2."""

from typing import Any, get_args

import pandas as pd
import xarray as xr

import analysis
import interventions as iv
import llm_jax
from analysis.statistics import UNBOUNDED
from experiments.ioi import paper
from experiments.ioi.bench import Bench, published
from experiments.ioi.sentences import Half
from experiments.output import wording
from experiments.output.report import Report, Section
from experiments.study.suite import Datasets, Results
from experiments.study.verdicts import Claim, conclude

_SHARE, _DRAWN = 0.02, 60
_CURVE = "edges by "


def run(bench: Bench) -> Results:
    """Scores the edges by each method on one half, and runs their circuits on the other."""
    protocol = bench.protocol
    choosing, held_out = (
        llm_jax.encode_pairs(
            bench.model, [x.pair("swap") for x in bench.sentences(count, half)], bos=bench.has_bos
        )
        for count, half in zip((protocol.scoring, protocol.circuits), get_args(Half), strict=True)
    )
    methods: dict[str, dict[str, Any]] = {name: {"method": name} for name in ("eap-ig", "eap")}
    for aim in ("raise", "match") if bench.masks else ():
        recipe = iv.MaskRecipe(aim=aim, updates=protocol.updates, seed=bench.seed)
        methods[f"mask, {aim}"] = {"method": "mask", "recipe": recipe}
    scores, curves = {}, dict[str, xr.Dataset]()
    for name, options in methods.items():
        scores[name] = bench.run(f"Scoring by {name}", iv.score_edges, *choosing, **options)
        options = {"random": 0 if curves else protocol.random, "seed": bench.seed}
        curves[_CURVE + name] = bench.run(
            "Circuits", iv.faithfulness, *held_out, scores[name], **options
        )
    return Results.of(curves, edge_scores=scores["eap-ig"])


def report(datasets: Datasets) -> Report:
    """Reports each method's faithfulness by size, and MIB's two areas."""
    curves = {n.removeprefix(_CURVE): x for n, x in datasets.items() if n.startswith(_CURVE)}
    main = curves["eap-ig"]
    at_share = main.sel(share=_SHARE)
    gap, count = (main.full - main.empty).values, int(at_share.edges)
    kept = at_share.objective - main.empty
    best = kept.sel(ranking="absolute").values
    at_random = {
        name: analysis.Ratio(best - kept.sel(ranking=name).values, gap)
        for name in main.ranking.values.tolist()[2:]
    }
    common: dict[str, Any] = {"within": UNBOUNDED, "digits": 2}
    claims = [
        Claim(
            f"With 2% of the edges ({count:,}), EAP-IG's circuit is over 0.9 faithful",
            {"": analysis.Ratio(best, gap)},
            above=0.9,
            **common,
        ),
        Claim("It is more faithful than random ones of its size", at_random, above=0, **common),
    ]
    if "mask, raise" in curves:
        raised = curves["mask, raise"].sel(ranking="signed")
        areas = (raised.objective - raised.empty).integrate("share").values
        bar = float(paper.AREAS["mask, raise"][0])
        text = f"A mask that raises the logit difference has a CPR above {bar}"
        theirs = published(datasets, f"{bar} at best")
        claims.append(
            Claim(text, {"": analysis.Ratio(areas, gap)}, above=bar, paper=theirs, **common)
        )

    own = at_share.sel(ranking="absolute")
    findings = [
        f"EAP-IG's strongest {count:,} edges are {float(own.faithfulness):.2f} faithful on "
        f"{main.sizes['example']:,} held-out sentences, with a KL divergence of "
        f"{float(own.kl.mean()):.2f}. With no edge that is {float(main.empty_kl.mean()):.2f}."
    ]
    rows = [_row(datasets, name, curve, "signed", "absolute") for name, curve in curves.items()]
    if random := main.ranking.values.tolist()[2:]:
        rows.append(_row(datasets, "random", main, random, random))
    about = (
        "CPR is the area under the faithfulness of the signed ranking, and CMD that between 1 and "
        "the absolute ranking's. CPR rewards a circuit for overshooting the model, so each KL "
        "divergence stands beside it: that of the circuits behind the CPR, as an area too."
    )
    about += published(
        datasets,
        " MIB's figures are on its own prompts, which differ from ours. Beside the masks stand its "
        "shared task's best and its own learned mask, which are other methods than ours.",
    )
    sections = [Section("MIB's areas", about, table=pd.DataFrame(rows))]
    sections += [Section(f"Ranked by {name}", "", analysis.plot(x)) for name, x in curves.items()]
    drawing = analysis.draw_circuit(datasets["edge_scores"], _DRAWN)
    sections.append(Section("EAP-IG's strongest edges", "Point at one for its score.", drawing))
    return conclude("A circuit of edges", findings, claims, sections)


def _row(
    datasets: Datasets, name: str, curve: xr.Dataset, for_cpr: Any, for_cmd: Any
) -> dict[str, str]:
    def mean(values: xr.DataArray, digits: int = 2) -> str:
        return wording.number(float(values.mean()), digits, signed=False)

    signed, absolute = curve.sel(ranking=for_cpr), curve.sel(ranking=for_cmd)
    row = {
        "Method": name,
        "CPR": mean(signed.cpr),
        "its KL": mean(signed.kl.integrate("share")),
        "CMD": mean(absolute.cmd, 3),
        "faithfulness at 2%": mean(absolute.faithfulness.sel(share=_SHARE)),
        "KL at 2%": mean(absolute.kl.sel(share=_SHARE)),
    }
    if datasets["model"].attrs["is_published"]:
        row["Paper: CPR"], row["Paper: CMD"] = paper.AREAS[name]
    return row
