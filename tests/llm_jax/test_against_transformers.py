"""Every family, from checkpoints that transformers itself builds and saves."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import convert
import interventions as iv
import llm_jax
from tests.decoders import FAMILIES, GEMMA3, SIZES, Hooked, random_ids
from tests.support import DATA

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def saved(folder, values, kind=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(values)))
    model = kind.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    # Every norm has a gain near 1. Gemma stores its gains less 1.
    unit_gain = 0 if "gemma" in config.model_type else 1
    for name, weight in model.named_parameters():
        is_gain = ("norm" in name or "ln_" in name) and name.endswith("weight")
        weight.copy_(0.2 * torch.randn_like(weight) + unit_gain * is_gain)
    model.save_pretrained(folder, max_shard_size="40KB")
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_every_layer_matches_in_both_dialects(family, tmp_path):
    theirs = saved(tmp_path, FAMILIES[family])
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    model = convert.load(tmp_path)
    # transformers saved its own dialect; the values that it was built from are in the old one.
    (tmp_path / "config.json").write_text(json.dumps(FAMILIES[family]))
    assert convert.load(tmp_path).config == model.config

    ids, hooked = random_ids(40, 7, 1), Hooked(tmp_path)
    sites = ["resid_pre", "v", "z", "attn_out", "mlp_post", "mlp_out", "resid_post"]
    sites += [] if model.config.features.norms_heads else ["q", "k"]
    result = iv.sweep(model, llm_jax.encode(model, ids), record=[*sites, "pattern", "logits"])
    for example, prompt in enumerate(ids):
        ours, n = result.isel(example=example), len(prompt)
        output = theirs(torch.tensor([prompt]), output_attentions=True)
        np.testing.assert_allclose(ours.logits[0], output.logits[0, -1], atol=1e-4, rtol=0)
        patterns = torch.cat(output.attentions)
        np.testing.assert_allclose(ours.pattern[..., :n, :n], patterns, atol=1e-4, rtol=0)
        for (site, layer), x in hooked(prompt)[1].items():
            if site in sites:
                np.testing.assert_allclose(
                    ours[site][layer, :n], x, atol=1e-4, rtol=0, err_msg=site
                )
        assert np.isnan(ours.resid_pre[:, n:]).all()


def test_the_text_tower_of_multimodal_gemma_3(tmp_path):
    text = {**SIZES, **GEMMA3, "num_hidden_layers": 7, "final_logit_softcapping": 1.0}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    values = {"model_type": "gemma3", "text_config": text, "vision_config": vision}
    values |= {"mm_tokens_per_image": 4, "eos_token_id": [1, 106]}
    folder = tmp_path / "theirs"
    theirs = saved(folder, values, transformers.AutoModelForImageTextToText)
    (folder / "config.json").write_text(json.dumps(values))
    (folder / "generation_config.json").unlink()
    model, (ids,) = convert.load(folder), random_ids(20)
    expected = theirs(torch.tensor([ids])).logits[0, -1]
    ours = iv.sweep(model, llm_jax.encode(model, [ids]), record="logits").logits[0, 0]
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)
    assert convert.verify(folder).ok.all()

    convert.save(model, tmp_path / "text", to="torch")
    np.testing.assert_allclose(
        Hooked(tmp_path / "text")(ids)[0][-1], expected.log_softmax(-1), atol=1e-5
    )
    assert convert.load(tmp_path / "text").vocabulary.stop_tokens == (1, 106)


@pytest.mark.parametrize("family", ["gpt2", "gpt2-variants", "neox", "neox-variants", "gemma2"])
def test_transformers_gets_back_the_very_tensors_that_it_saved(family, tmp_path):
    theirs = saved(tmp_path / "theirs", FAMILIES[family])
    convert.save(convert.load(tmp_path / "theirs"), tmp_path / "ours")
    convert.save(convert.load(tmp_path / "ours"), tmp_path / "back", to="torch")
    before, after = (
        {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}
        for folder in (tmp_path / "theirs", tmp_path / "back")
    )
    np.testing.assert_equal(after, before)
    ids = torch.tensor(random_ids(20))
    assert torch.equal(Hooked(tmp_path / "back").model(ids).logits, theirs(ids).logits)


def test_shards_that_torch_saved_load_as_safetensors_do(tmp_path):
    state = saved(tmp_path, FAMILIES["gpt2"]).state_dict()
    expected = convert.weights.digest(convert.load(tmp_path))
    for file in tmp_path.glob("model*"):
        file.unlink()
    state["transformer.h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool).tril()
    files = {name: f"pytorch_model-0000{1 + ('.h.' in name)}-of-00002.bin" for name in state}
    for file in set(files.values()):
        torch.save({name: x for name, x in state.items() if files[name] == file}, tmp_path / file)
    (tmp_path / "pytorch_model.bin.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files})
    )
    assert convert.weights.digest(convert.load(tmp_path)) == expected
    assert convert.verify(tmp_path, length=8).ok.all()


@pytest.mark.slow
def test_smollm2_matches_in_logits_and_greedy_text(smol):
    folder = smol.vocabulary.folder
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = ["Name a colour.", "What is the capital of France, and why is it famous?"]
    prompts = llm_jax.encode(smol, texts, chat=True)
    logits = iv.sweep(smol, prompts, record="logits", lanes=1).logits
    written = llm_jax.generate(smol, prompts, max_tokens=12)
    for example, text in enumerate(texts):
        turn = [{"role": "user", "content": text}]
        given = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        with torch.inference_mode():
            expected = theirs(**given).logits[0, -1]
            tokens = theirs.generate(**given, max_new_tokens=12, do_sample=False)
        np.testing.assert_allclose(logits[example, 0], expected, atol=1e-3, rtol=0)
        new = tokens[0, given["input_ids"].shape[1] :]
        assert written.text[example, 0] == tokenizer.decode(new, skip_special_tokens=True)


@pytest.mark.slow
def test_smollm2_reproduces_the_reference_grid(smol):
    grid = json.loads((DATA / "ioi-grid.json").read_text())
    result = llm_jax.patch(smol, [llm_jax.Pair(*(grid[name] for name in llm_jax.Pair._fields))])
    np.testing.assert_allclose(result.logit_diff[0], grid["logit_diff"], atol=1e-3, rtol=0)
