"""The calls that made the decoder's samples in `tests/data/format-1`."""

import convert
import interventions as iv
import llm_jax
from tests.support import DATA

FOLDER = DATA / "format-1" / "decoder-sweeps"
# By folder: the dtype, the edit and the record.
RUNS = {
    "zero": ("float32", iv.zero("mlp_out", layer=iv.each), iv.record("z", position=-1, layer=0)),
    "mean": ("float32", iv.mean("mlp_out", layer=iv.each), iv.record("z", position=-1, layer=0)),
    "record": ("float32", iv.zero("mlp_out", layer=iv.each), iv.record("z", layer=0)),
    "bfloat16": ("bfloat16", iv.zero("mlp_out", layer=iv.each), iv.record("z", position=-1)),
}


def decoder(dtype="float32"):
    return convert.load(DATA / "format-1" / "decoder", dtype=dtype)


def prompts(model):
    ids = [[3, 4, 5], [6, 7, 8, 9], [10, 11]]
    return llm_jax.encode(model, ids, answer=[[5, 6]] * 3, foil=[[7]] * 3)


def run(name, **options):
    dtype, edit, record = RUNS[name]
    model = decoder(dtype)
    return iv.sweep(model, prompts(model), edit, record=record, lanes=1, **options)
