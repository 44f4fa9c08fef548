"""Loading and saving, with no torch."""

import json
import os
import pickle
import re
import shutil
import zipfile

import numpy as np
import pytest
import yaml

import convert
from convert import decoder_tensors, torch_file, weights
from interventions import InputError
from tests.support import DATA, RANDOM_MODELS


def assert_same(first, second):
    assert first.config == second.config
    assert weights.digest(first) == weights.digest(second)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DATA / "hrm-rope", tmp_path / "model")


def change_config(folder, **changes):
    config = yaml.safe_load((folder / "all_config.yaml").read_text())
    config["arch"] = {k: v for k, v in (config["arch"] | changes).items() if v is not None}
    (folder / "all_config.yaml").write_text(yaml.safe_dump(config))


def refused(source, message):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        convert.load(source)
    return str(caught.value)


@pytest.mark.parametrize("name", RANDOM_MODELS)
def test_a_round_trip_through_both_formats_changes_nothing(name, tmp_path):
    model = convert.load(DATA / name)
    convert.save(model, tmp_path / "ours")
    convert.save(convert.load(tmp_path / "ours"), tmp_path / "theirs", to="torch")
    assert_same(convert.load(tmp_path / "theirs"), model)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in files if str(tmp_path).encode() in path.read_bytes()]


def test_upstreams_default_cycles_are_refused_for_a_maze_trm_without_its_own_yaml(tmp_path):
    tensors = torch_file.read(DATA / "trm-mlp" / "step_65100")
    by_token = ("embed_tokens.embedding_weight", "lm_head.weight")
    maze = {name: x[:6] if name.endswith(by_token) else x for name, x in tensors.items()}
    torch_file.write(tmp_path / "maze", maze)
    arch = yaml.safe_load((DATA / "trm-mlp" / "all_config.yaml").read_text())["arch"]

    def cycles(file, document):
        (tmp_path / "trm.yaml").write_text(yaml.safe_dump(document))
        return convert.load(file, config=tmp_path / "trm.yaml").config.L_cycles

    default = arch | {"L_cycles": 6}
    with pytest.raises(InputError, match="mazes, which upstream trains with L_cycles: 4"):
        cycles(tmp_path / "maze", default)
    assert cycles(tmp_path / "maze", arch | {"L_cycles": 4}) == 4
    assert cycles(tmp_path / "maze", {"arch": default}) == 6
    assert cycles(DATA / "trm-mlp" / "step_65100", default) == 6


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_16_bit_value_that_is_not_finite_is_found(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    finite = np.isfinite(values.astype(np.float32))
    assert decoder_tensors._is_finite(values[finite])
    for others in ([], [1.0], [-1.0], [-2.0, 3.0]):
        others = np.array(others, dtype)
        assert not any(decoder_tensors._is_finite(np.append(others, x)) for x in values[~finite])


def test_a_checkpoint_of_format_1_still_opens():
    assert_same(convert.load(DATA / "format-1" / "checkpoint"), convert.load(DATA / "hrm-rope"))


def test_a_file_a_folder_and_a_run_all_load(folder):
    model = convert.load(folder)
    assert_same(convert.load(folder / "checkpoint"), model)
    (folder / "checkpoint").rename(folder / "step_100")
    (folder / "step_99").write_text("older")
    (folder / "step_100_all_preds.0").write_text("not weights")
    change_config(folder, puzzle_emb_ndim="${.hidden_size}", rms_norm_eps="1e-5")
    change_config(folder, name="recursive_reasoning.hrm@HierarchicalReasoningModel_ACTV1")
    assert_same(convert.load(folder), model)
    (folder / "all_config.yaml").rename(folder / "other.yaml")
    refused(folder, "There is no all_config.yaml beside")
    assert_same(convert.load(folder, config=folder / "other.yaml"), model)


def test_every_wrong_tensor_is_listed(folder):
    tensors = {
        name.split("inner.")[1]: t for name, t in torch_file.read(folder / "checkpoint").items()
    }
    del tensors["H_init"], tensors["L_level.layers.1.mlp.down_proj.weight"]
    tensors |= {
        "extra": np.zeros(3, "f4"),
        "q_head.bias": np.zeros(3, "f4"),
        "L_init": np.full(32, np.nan, "f4"),
    }
    (folder / "checkpoint").unlink()
    torch_file.write(folder / "checkpoint", tensors)
    assert refused(folder, "do not fit").splitlines()[1:] == [
        "  misshapen: q_head.bias is [3], not [2]",
        "  missing: H_init [32]",
        "  missing: L_level.layers.1.mlp.down_proj.weight [32, 256]",
        "  not finite: L_init",
        "  unused: extra [3]",
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"name": "recursive_reasoning.trm_singlez@TinyRecursiveReasoningModel_ACTV1"},
            "another architecture",
        ),
        ({"name": "baselines.rnn@Model"}, "another architecture"),
        ({"num_heads": None}, "lacks num_heads"),
        ({"num_heads": 5}, "does not divide into 5 heads"),
        ({"H_cycles": "two"}, "H_cycles = 'two'"),
        ({"use_gating": True}, "settings that upstream's HRM lacks: use_gating"),
        ({"H_layers": 1}, "unused: H_level.layers.1"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, changes, message):
    change_config(folder, **changes)
    refused(folder, message)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_that_holds_anything_but_tensors_is_refused_and_not_run(folder):
    marker = folder / "ran"
    for content, message in [
        ({"weight": Payload(str(marker))}, "mkdir, which loading would run"),
        ({"step": 5}, "holds more than tensors: 'step'"),
        ([1], "not a state dict"),
    ]:
        with zipfile.ZipFile(folder / "checkpoint", "w") as archive:
            archive.writestr("archive/data.pkl", pickle.dumps(content))
        refused(folder, message)
    (folder / "checkpoint").write_bytes(pickle.dumps(Payload(str(marker))))
    refused(folder, "not a checkpoint in the zip format")
    assert not marker.exists()


def test_a_damaged_file_is_refused_or_loads_the_same_weights(folder):
    path = folder / "checkpoint"
    whole, expected = path.read_bytes(), weights.digest(torch_file.read(path))
    for length in (0, 100, len(whole) // 2, len(whole) - 30):
        path.write_bytes(whole[:length])
        refused(folder, "is cut short or damaged")
    rng = np.random.default_rng(0)
    for place in [*rng.integers(3000, size=60), *rng.integers(-3000, 0, size=60), 100_000]:
        damaged = bytearray(whole)
        damaged[place] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        try:
            assert weights.digest(torch_file.read(path)) == expected
        except InputError:
            continue
    refused(folder, "damaged")


def test_a_view_outside_its_storage_is_refused(tmp_path):
    torch_file.write(tmp_path / "good", {"w": np.zeros(7, "f4")})
    with zipfile.ZipFile(tmp_path / "good") as good, zipfile.ZipFile(tmp_path / "bad", "w") as bad:
        for name in good.namelist():
            # A stride of 9 in place of 1.
            bad.writestr(name, good.read(name).replace(b"K\x01\x85", b"K\x09\x85"))
    with pytest.raises(InputError, match="damaged"):
        torch_file.read(tmp_path / "bad")


def test_our_own_damaged_or_newer_checkpoint_is_refused(tmp_path):
    ours = shutil.copytree(DATA / "format-1" / "checkpoint", tmp_path / "ours")
    description = json.loads((ours / "scanlens.json").read_text())
    for change, message in [
        ({"format_version": 2}, "Upgrade scanlens"),
        ({"sha256": {"weights": "0"}}, "checksum"),
    ]:
        (ours / "scanlens.json").write_text(json.dumps(description | change))
        refused(ours, message)
    largest = max((p for p in ours.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])
    refused(ours, "cut short or damaged")


def test_saving_never_overwrites(folder):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for destination in (folder, folder / "checkpoint"):
        with pytest.raises(InputError, match="already holds other work"):
            convert.save(convert.load(folder), destination)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_run_means_its_last_finished_checkpoint(tmp_path):
    run = shutil.copytree(DATA / "format-1" / "run", tmp_path / "run")
    cut_off = shutil.copytree(run / "step_2", run / "step_4")
    (cut_off / "scanlens.json").rename(cut_off / ".unfinished-scanlens.json")
    (run / "step_6").mkdir()
    assert list(convert.load_each(run)) == [2]
    assert convert.load(run).config == convert.load(run / "step_2").config
    with pytest.raises(InputError, match="never finished"):
        convert.load(cut_off)
