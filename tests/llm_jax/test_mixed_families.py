"""Families whose layers differ or loop: against transformers, and alike in every schedule."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import analysis
import convert
import interventions as iv
import llm_jax
from convert import decoder_config
from tests.decoders import MIXED, random_ids, write_checkpoint, write_tokenizer

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
turns = pytest.importorskip("tests.turns")

IDS = random_ids(13, 6)
ANSWERS, FOILS = [[5, 9, 4], [6]], [[7, 8], [8, 3]]
ONE = {"devices": jax.devices()[:1]}
QUICK = ("qwen3.5-moe", "gemma4-small", "hrm-text")


def built(values, kind=transformers.AutoModelForCausalLM):
    """Returns transformers' model, with no gain, bias or other vector at its default."""
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(**json.loads(json.dumps(values))))
    for name, x in model.eval().requires_grad_(False).state_dict().items():
        is_gain = x.ndim == 1 and any(word in name for word in ("norm", "scal"))
        x.copy_(0.2 * torch.randn_like(x) + is_gain)
    return model


def outputs_in_order(result):
    """Returns every block's output, as [example, turn, position, width]."""
    if "L.resid_post" in result:
        low, high = result["L.resid_post"].values, result["H.resid_post"].values
        found = np.concatenate([low, high[:, :, None]], 2)
    else:
        found = result.resid_post.values
    return found.reshape(len(found), -1, *found.shape[-2:])


def blocks_of(model):
    return [site for site in model.sites if site.endswith("resid_post")]


@pytest.fixture(
    scope="module",
    params=[n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in MIXED],
)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    if request.param == "ouro":
        return write_checkpoint(folder, "ouro")
    built(MIXED[request.param]).save_pretrained(folder)
    write_tokenizer(folder)
    saved = convert.load(folder).config
    (folder / "config.json").write_text(json.dumps(MIXED[request.param]))
    assert convert.load(folder).config == saved
    return folder


def test_every_layer_and_whole_answers_match(folder):
    model, theirs = convert.load(folder), turns.load(folder)
    prompts = llm_jax.encode(model, IDS, answer=ANSWERS, foil=FOILS)
    result = iv.sweep(model, prompts, record=[*blocks_of(model), "logits"], **ONE)
    for example, ids in enumerate(IDS):
        log_probs, outputs = turns.run(theirs, ids)
        ours = outputs_in_order(result)[example, :, : len(ids)]
        np.testing.assert_allclose(ours, outputs, atol=1e-4, rtol=0)
        ours = jax.nn.log_softmax(result.logits.values[example, 0])
        np.testing.assert_allclose(ours, log_probs[-1], atol=1e-4, rtol=0)

        def total(more, ids=ids):
            scores = turns.run(theirs, ids + more, len(ids))[0][len(ids) - 1 :]
            return scores[range(len(more)), more].sum()

        expected = total(ANSWERS[example]) - total(FOILS[example])
        np.testing.assert_allclose(result.logit_diff[example], expected, atol=1e-4)


def test_the_other_layout_and_ours_hold_the_same_weights(folder, tmp_path):
    model = convert.load(folder)
    state = {name: x.numpy().copy() for name, x in turns.load(folder).state_dict().items()}
    (tmp_path / "plain").mkdir()
    save_file(state, tmp_path / "plain" / "model.safetensors")
    (tmp_path / "plain" / "config.json").write_text((folder / "config.json").read_text())
    convert.save(convert.load(tmp_path / "plain"), tmp_path / "ours")
    convert.save(back := convert.load(tmp_path / "ours"), tmp_path / "back", to="torch")
    assert convert.weights.digest(back) == convert.weights.digest(model)
    for name, x in turns.load(tmp_path / "back").state_dict().items():
        np.testing.assert_array_equal(x, state[name])


def test_verify_passes(folder):
    assert convert.verify(folder, length=20).ok.all()


def edit_for(model, **where):
    site = next(name for name in model.sites if name.endswith("attn_out"))
    return iv.add(site, np.linspace(-2, 2, model.config.width), **where)


def test_packed_equals_whole_rows_and_one_prompt_alone(folder):
    model = convert.load(folder)
    prompts = llm_jax.encode(model, IDS, answer=ANSWERS, foil=FOILS)
    edit = edit_for(model, layer=iv.each, position=iv.each([1, -2]))
    options = {"record": iv.record(blocks_of(model)[-1], position=-1), **ONE}
    packed, whole = (iv.sweep(model, prompts, edit, pack=p, **options) for p in (True, False))
    assert packed.attrs["packed"] != model.config.both_ways
    assert ("both ways" in packed.attrs.get("not_packed_because_of", "")) == model.config.both_ways
    assert (abs(whole.logit_diff - whole.baseline_logit_diff) > 1e-3).any()
    for name in ("logit_diff", blocks_of(model)[-1]):
        np.testing.assert_allclose(packed[name], whole[name], atol=1e-4)
    alone = iv.sweep(model, prompts[1], edit, pack=False, **ONE)
    np.testing.assert_allclose(alone.logit_diff[0], whole.logit_diff[1], atol=1e-4)


def test_a_stream_gives_each_text_the_activations_that_it_has_as_a_prompt(folder):
    model, texts = convert.load(folder), ["When John and Mary went to the store", "one two"] * 2
    site = blocks_of(model)[0]
    where = dict.fromkeys(model.sites[site].loops, -1)
    (block,) = analysis.stream(model, llm_jax.Corpus.of(model, texts), site, **where).blocks()
    record = iv.record(site, name="x", position="after_first", **where)
    alone = iv.sweep(model, llm_jax.encode(model, texts), record=record, **ONE).x.values
    ours = block.values[block.tokens.argsort(), 0]
    np.testing.assert_allclose(ours, alone[~np.isnan(alone[..., 0])], atol=1e-4)


def test_cached_generation_equals_an_uncached_run_under_an_edit(folder):
    model = convert.load(folder)
    edit = edit_for(model, layer=1)
    if model.config.linear:
        edit = iv.compose(edit, iv.zero("linear.state", head=1, position=2))
        edit = iv.compose(edit, iv.add("linear.state", np.arange(10) / 9, position="continuation"))
    ids = random_ids(6, 9)
    written = llm_jax.generate(model, ids, edit, max_tokens=4, stop_at_eos=False, **ONE)
    prompts = llm_jax.encode(model, ids, answer=written.tokens.values[:, 0].tolist())
    whole = iv.sweep(model, prompts, edit, pack=False, **ONE)
    np.testing.assert_allclose(written.log_probs.sum("at_token")[:, 0], whole.log_prob, atol=1e-4)
    unedited = llm_jax.encode(model, ids, answer=written.baseline_tokens.values[:, 0].tolist())
    expected = iv.sweep(model, unedited, **ONE).log_prob
    np.testing.assert_allclose(
        written.baseline_log_probs.sum("at_token")[:, 0], expected, atol=1e-4
    )


def test_attribution_is_the_gradient_through_every_layer_and_loop(folder):
    model, theirs = convert.load(folder), turns.load(folder)
    direction = np.linspace(-1, 1, model.config.width, dtype=np.float32)
    site = next(name for name in model.sites if name.endswith("resid_pre"))
    first = dict.fromkeys(model.sites[site].loops, 0)
    prompts = llm_jax.encode(model, IDS[:1], answer=[[5]])
    ours = iv.attribute(model, prompts, iv.add(site, direction, **first), **ONE)
    size = torch.zeros((), requires_grad=True)
    block = "model.L_module.layers.0" if "L." in site else "model.layers.0"
    hook = {block: lambda x, turn: None if turn else x + size * torch.tensor(direction)}
    turns.run(theirs, IDS[0], before=hook)[0][-1, 5].backward()
    assert abs(size.grad) > 1e-3
    np.testing.assert_allclose(ours.attribution[0], size.grad, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kind", "vision"),
    [
        ("qwen3.5-moe", "qwen3_5_moe", {"depth": 1, "hidden_size": 8, "num_heads": 1}),
        ("gemma4-small", "gemma4", None),
    ],
)
def test_the_text_tower_of_a_multimodal_checkpoint(family, kind, vision, tmp_path):
    values = {"model_type": kind, "text_config": MIXED[family], "vision_config": vision}
    theirs = built(values, transformers.AutoModelForImageTextToText)
    theirs.set_experts_implementation("eager")
    theirs.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    # Released files also have a head for drafting, or the keys of layers that share another's.
    spare = "mtp.fc.weight" if vision else "model.language_model.layers.3.self_attn.k_proj.weight"
    save_file(tensors | {spare: np.ones(3, np.float32)}, tmp_path / "model.safetensors")
    model = convert.load(tmp_path)
    ours = iv.sweep(model, llm_jax.encode(model, IDS[:1]), record="logits", **ONE).logits[0, 0]
    np.testing.assert_allclose(ours, theirs(torch.tensor(IDS[:1])).logits[0, -1], atol=1e-4, rtol=0)
    assert convert.verify(tmp_path, length=8).ok.all()


@pytest.mark.parametrize(
    ("family", "change", "key"),
    [
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3.5", {"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ("qwen3.5-moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3.5", {"model_type": "qwen3_next"}, "model_type"),
        ("gemma4-small", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4-small", {"vocab_size_per_layer_input": 200}, "vocab_size_per_layer_input"),
        ("gemma4-small", {"per_layer_config": {"0": {"head_dim": 4}}}, "per_layer_config"),
        ("gemma4-small", {"per_layer_config": {"1": {"intermediate_size": 4}}}, "per_layer_config"),
        ("hrm-text", {"num_key_value_heads": 1}, "num_key_value_heads"),
        ("hrm-text", {"mlp_bias": True}, "mlp_bias"),
        ("ouro", {"early_exit_step": 1}, "early_exit_step"),
        ("ouro", {"model_type": "nanbeige"}, "model_type"),
        ("ouro", {"model_type": "llama", "num_loops": 2}, "num_loops"),
    ],
)
def test_a_variant_that_we_lack_is_refused_by_its_key(family, change, key):
    with pytest.raises(iv.InputError, match=key):
        decoder_config.parse(MIXED[family] | change, "config.json")
