"""A config or a tokenizer from the cache is exactly what transformers gives."""

import json
import shutil

import numpy as np
import pytest
import transformers

import llm_jax
from convert import decoder_config
from interventions import InputError
from llm_jax import transformers_cache
from llm_jax.bare_tokenizer import BareTokenizer, state_of
from llm_jax.vocabulary import Vocabulary
from tests import decoders

PIECES = ["John", " Mary", "1984", " 17", "  ", "\n", "\t", "it's", " .", "\u00e9", "e\u0301"]
PIECES += ["\u4e2d", "\U0001f600", "\u2581", "\x00", "<s>", "</s>", "<|endoftext|>", "<|im_start|>"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers_cache, "_folder", tmp_path / "cache")
    return tmp_path / "cache"


def forbid_transformers(monkeypatch):
    for module in ("convert.decoder_config", "llm_jax.vocabulary"):
        monkeypatch.setattr(f"{module}.transformers", lambda: pytest.fail("It was imported."))


def assert_same_as_transformers(folder, monkeypatch):
    assert Vocabulary(folder).quick_tokenizer
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    forbid_transformers(monkeypatch)
    ours, rng = Vocabulary(folder).quick_tokenizer, np.random.default_rng(0)
    assert isinstance(ours, BareTokenizer)
    strings = ["".join(PIECES[n] for n in rng.integers(len(PIECES), size=8)) for _ in range(100)]
    for special in (False, True):
        options = {"add_special_tokens": special, "return_offsets_mapping": True}
        expected = theirs(strings, **options)
        assert ours(strings, **options) == {n: expected[n] for n in ("input_ids", "offset_mapping")}
    for ids in [*expected["input_ids"], *rng.integers(len(theirs) + 5, size=(100, 3)).tolist()]:
        assert ours.decode(ids) == theirs.decode(ids, clean_up_tokenization_spaces=False)
        assert ours.convert_ids_to_tokens(ids[-1]) == theirs.convert_ids_to_tokens(ids[-1])
    for piece in PIECES:
        assert ours.convert_tokens_to_ids(piece) == theirs.convert_tokens_to_ids(piece)
    for name in ("bos_token", "bos_token_id", "unk_token", "unk_token_id"):
        assert getattr(ours, name) == getattr(theirs, name)


def change_settings(folder, **changes):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_every_family_parses_the_same_from_the_cache(tmp_path, monkeypatch):
    configs = [*decoders.FAMILIES.values(), *decoders.MIXED.values()]
    configs += [{"model_type": kind} for kind in decoder_config.READERS if kind != "ouro"]

    def parse_all(dtype):
        return [decoder_config.parse(values, "config.json", dtype) for values in configs]

    expected = parse_all("bfloat16")
    monkeypatch.setattr(transformers_cache, "_folder", tmp_path)
    monkeypatch.setattr(transformers_cache, "_MOST_ENTRIES", len(configs))
    parse_all("float32")
    forbid_transformers(monkeypatch)
    assert parse_all("bfloat16") == expected
    with pytest.raises(InputError, match="float16"):
        decoder_config.parse(decoders.FAMILIES["gemma3"], "config.json", "float16")


@pytest.mark.parametrize("split_special", [False, True])
@pytest.mark.parametrize("kind", ["PreTrained", "GPT2", "GPTNeoX", "Llama", "Qwen2", "Gemma"])
def test_each_class_tokenises_the_same_from_the_cache(
    kind, split_special, tmp_path, cache, monkeypatch
):
    (folder := tmp_path / "model").mkdir()
    decoders.write_tokenizer(folder)
    (folder / "config.json").write_text("{}")
    change_settings(folder, tokenizer_class=f"{kind}TokenizerFast", unk_token="</s>")
    change_settings(folder, split_special_tokens=split_special)
    assert_same_as_transformers(folder, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("name", [decoders.SMOL, decoders.GPT2, decoders.PYTHIA])
def test_released_tokenizers_are_the_same_from_the_cache(name, cache, monkeypatch):
    assert_same_as_transformers(decoders.released(name), monkeypatch)


def test_a_changed_file_or_a_damaged_entry_is_read_anew(llama_folder, tmp_path, cache):
    folder = shutil.copytree(llama_folder, tmp_path / "model")
    assert Vocabulary(folder).quick_tokenizer.bos_token == "<s>"
    assert Vocabulary(folder).awaits_reply("<s>U:John\nA:")
    (entry,) = cache.iterdir()
    entry.write_bytes(entry.read_bytes().replace(b'"bos_token_id": 0', b'"bos_token_id": 7'))
    assert Vocabulary(folder).quick_tokenizer.bos_token_id == 0
    change_settings(folder, bos_token="</s>", chat_template=None)
    assert Vocabulary(folder).quick_tokenizer.bos_token == "</s>"
    assert not Vocabulary(folder).awaits_reply("<s>U:John\nA:")


def test_chat_prompts_are_the_same_with_the_cache(llama, llama_folder, cache):
    def tokens(vocabulary):
        weights = {name: weight[...] for name, weight in llama.weights.items()}
        model = llm_jax.Decoder(llama.config, weights, vocabulary)
        return llm_jax.encode(model, ["John went"], answer=" Mary", chat=True).ids[0]

    theirs = transformers.AutoTokenizer.from_pretrained(llama_folder)
    turn = [{"role": "user", "content": "John went"}]
    expected = theirs.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    for _ in range(2):
        assert list(tokens(Vocabulary(llama_folder))) == expected


def test_a_class_that_does_more_than_pass_text_on_is_left_to_transformers(llama_folder):
    class Shouting(transformers.TokenizersBackend):
        def _decode(self, *args, **options):
            return super()._decode(*args, **options).replace("John", "JOHN")

    assert state_of(transformers.TokenizersBackend.from_pretrained(llama_folder))
    assert state_of(Shouting.from_pretrained(llama_folder)) is None


def test_only_the_latest_entries_are_kept(cache):
    for number in range(40):
        assert transformers_cache.cached(lambda n=number: n, [bytes(number)], ()) == number
    assert len(list(cache.iterdir())) == 32
