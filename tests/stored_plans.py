"""The sweeps whose fingerprints and order are in `tests/data/format-1/plans.json`."""

import numpy as np

import interventions as iv
import llm_jax
from tests import stored_runs
from tests.support import toy

each = iv.each


def scaled(x, params):
    return x * params["gain"]


# A function's own fingerprint depends on the version of JAX.
scaled.fingerprint = "scaled"


def toy_edits():
    first, second, third = (toy(2, seed)[1] for seed in (1, 2, 3))
    rows = np.eye(4)
    return {
        "sites": iv.zero(["h", "pre"], step=each, position=each([0, [1, 2]])),
        "list": [
            iv.freeze("h", step=each([1, 3])),
            iv.compose(),
            iv.reset("h", step=2),
            iv.mean("pre", per_position=each([False, True]), layer=1),
            iv.zero("out", width=slice(2)),
        ],
        "numbers": iv.compose(
            iv.add("h", each(rows), strength=each([-0.0, 1e-9, 2])),
            iv.noise("h", scale=0.5, sample=each(range(2)), step=each([1, 2])),
        ),
        "ranks": iv.project_out("pre", each([rows[:3], rows[:1], rows]), step=each([4, 0])),
        "params": iv.apply("h", scaled, {"gain": each([2, 0.5, np.ones(4), np.ones((3, 4))])}),
        "equal draws": iv.resample("h", step=each, sample=each(range(3))),
        "equal donors": [iv.patch("h", donor=[1, 0], step=step) for step in (3, 1, 2)],
        "sets of donors": iv.compose(
            iv.patch("h", donor=each([first, second]), source_step=each([1, 0])),
            iv.patch("pre", donor=third),
        ),
        "under": [
            iv.compose(
                iv.patch(["h", "pre"], step=4, under=iv.patch("h", under=iv.zero("h", step=each))),
                iv.patch("h_exit", step=3, under=iv.compose(iv.zero("pre"), iv.restore("h"))),
            ),
            iv.patch("h", step=each([2, 3]), under=iv.zero("h", step=1)),
        ],
    }


def decoder_edits(model):
    donor = llm_jax.encode(model, [[4, 4, 5], [1, 7, 8, 9], [2, 1, 3]])
    return {
        "positions": iv.zero("resid_pre", layer=each, position=each),
        "from the end": iv.patch("z", donor=donor, position=each([-1, -2]), head=each),
        "other positions": iv.patch("k", source_position=each([0, 1]), position=-1, layer=each),
        "pattern": [iv.zero("pattern", key=each), iv.resample("mlp_out", position=-1)],
    }


def sweeps():
    """Returns the model, the data and the edits of each, by name."""
    model = stored_runs.decoder()
    prompts = stored_runs.prompts(model)
    on_toy = {name: (*toy(2), edits) for name, edits in toy_edits().items()}
    return on_toy | {name: (model, prompts, edits) for name, edits in decoder_edits(model).items()}
