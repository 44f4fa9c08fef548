"""Streams of text, and all that reads them, against transformers with plain hooks."""

import dataclasses
import html.parser
import tempfile
import weakref

import numpy as np
import pytest

import analysis
import convert
import interventions as iv
import llm_jax
from analysis import Autoencoder, features
from analysis.activations import shuffling, streaming
from tests import decoders
from tests.analysis import published

RNG = np.random.default_rng(0)
WORDS = decoders.CORPUS[0].split()
MARKUP = '</span><script>alert("x")</script> $a$ \u202e中'
TEXTS = [" ".join(RNG.choice(WORDS, n)) for n in RNG.integers(1, 16, 22)] + ["", MARKUP]
TEST = analysis.held_out(len(TEXTS), share=0.5)


@pytest.fixture(scope="module")
def corpus(gemma):
    return llm_jax.Corpus.of(gemma, TEXTS, context=16)


@pytest.fixture(scope="module")
def stream(gemma, corpus):
    return analysis.stream(gemma, corpus, "resid_post", layer=2)


@pytest.fixture(scope="module")
def windows(hooked, gemma):
    """Each window's document and ids, cut by hand, and its activations in transformers."""
    every = [gemma.vocabulary.tokenizer(text).input_ids[1:] for text in TEXTS]
    cut = [(d, [0, *x[n : n + 15]]) for d, x in enumerate(every) for n in range(0, len(x), 15)]
    return [(document, ids, hooked(ids)[1]) for document, ids in cut]


def expected(windows, site="resid_post", layer=2):
    """Returns each counted token's activation, and its document."""
    x = np.concatenate([seen[site, layer][1:].flatten(1).numpy() for *_, seen in windows])
    return x, np.concatenate([[document] * (len(ids) - 1) for document, ids, _ in windows])


def whole(stream):
    tokens, values = map(np.concatenate, zip(*stream.blocks(), strict=True))
    assert sorted(tokens) == list(range(stream.count()))
    return values[tokens.argsort()]


def random_autoencoder(origin, width):
    rng = np.random.default_rng(1)
    encoder, bias, centre = (np.float32(rng.normal(size=n)) for n in ((width, 40), 40, width))
    decoder = np.float32(analysis.geometry.unit(rng.normal(size=(40, width))))
    return Autoencoder(
        0.2 * encoder, bias - 1e4 * (np.arange(40) == 39), decoder, centre, None, origin
    )


@pytest.fixture(scope="module")
def sae(stream):
    return random_autoencoder(stream.origin, stream.width)


def encoded(sae, x):
    return np.maximum((x - sae.centre) @ sae.encoder + sae.encoder_bias, 0)


@pytest.mark.slow
def test_a_stream_has_the_activations_of_each_window_alone(gemma, corpus, stream, windows):
    np.testing.assert_allclose(whole(stream)[:, 0], expected(windows)[0], atol=1e-4)
    np.testing.assert_array_equal(whole(stream.kept()), whole(stream))
    heads = whole(analysis.stream(gemma, corpus, "z", layer=[-1, 0, 2], head=[4, 1]))
    for step, layer in enumerate([0, 2, 3]):
        z = expected(windows, "z", layer)[0].reshape(len(heads), 6, 8)
        np.testing.assert_allclose(heads[:, step], z[:, [1, 4]].reshape(-1, 16), atol=1e-4)


@pytest.mark.slow
def test_weights_may_be_split_over_devices(gemma_folder, corpus, windows):
    split = analysis.stream(convert.load(gemma_folder, mesh="2x2"), corpus, "resid_post", layer=2)
    np.testing.assert_allclose(whole(split)[:, 0], expected(windows)[0], atol=1e-4)


@pytest.mark.slow
def test_nothing_after_the_site_is_computed(gemma, corpus):
    def flops(site, layer):
        place = analysis.stream(gemma, corpus, site, layer=layer)._place
        batch, _ = next(corpus.packed(np.arange(2), 1))
        return streaming._activations.lower(place, gemma, batch).compile().cost_analysis()["flops"]

    assert 20 * flops("resid_pre", 0) < flops("attn_out", 0) < 0.8 * flops("resid_post", 0)


@pytest.mark.parametrize("vectors", [40, 1000])
def test_shuffling_uses_each_vector_of_a_pass_once(vectors, monkeypatch):
    monkeypatch.setattr(shuffling, "_BUFFER_BYTES", 0)
    passes = []

    def one_pass():
        passes.append(1)
        return iter(np.array_split(np.arange(vectors, dtype=np.float32)[:, None], 7))

    rng = np.random.default_rng(0)
    drawn = np.stack(
        list(shuffling.shuffled_batches(one_pass, (vectors, 1), 10, vectors // 5, rng))
    )
    assert (np.bincount(drawn.ravel().astype(int)) == 2).all()
    assert len(passes) == (1 if vectors == 40 else 2)
    assert np.ptp(drawn, axis=1).mean() > 25


@pytest.mark.slow
def test_an_autoencoder_learns_from_a_stream_that_is_never_held(gemma, monkeypatch):
    monkeypatch.setattr(shuffling, "_BUFFER_BYTES", 0)
    corpus = llm_jax.Corpus.of(gemma, TEXTS * 50, context=16)
    text = analysis.stream(gemma, corpus, "resid_post", layer=2)
    computed, held, compute = [], [], analysis.Stream._computed

    def watched(*arguments):
        for block in compute(*arguments):
            computed.append((weakref.ref(block.values), len(block.tokens)))
            held.append(sum(values() is not None for values, _ in computed))
            yield block

    recipe = analysis.AutoencoderRecipe(
        features=64, k=8, batch=64, updates=text.count() // 64, redraws=0, lr=0.01
    )
    with monkeypatch.context() as patch:
        patch.delattr(tempfile, "TemporaryFile")
        patch.setattr(streaming, "_TOKENS_ON_CPU", 64)
        patch.setattr(analysis.Stream, "_computed", watched)
        fitted = analysis.fit_autoencoder(text, recipe)
    assert max(held) <= 2 < len(computed) / 20
    assert text.count() - 64 < sum(count for _, count in computed) <= text.count()
    some = np.arange(len(corpus)) < len(TEXTS)
    assert features.reconstruction(fitted, text, some).variance_explained.mean() > 0.8


@pytest.mark.slow
def test_scores_of_features_are_by_token_and_pooled_by_document(sae, stream, windows):
    x, documents = expected(windows)
    labels = np.arange(len(x)) % 3 == 0
    x, labels, documents = (a[TEST[documents]] for a in (x, labels, documents))
    h = encoded(sae, x)
    errors, spreads = (
        np.bincount(documents, (a**2).sum(1))[np.unique(documents)]
        for a in (h @ sae.decoder + sae.centre - x, x - x.mean(0))
    )
    scores = features.reconstruction(sae, stream, TEST)
    assert scores.example.values.tolist() == np.unique(documents).tolist()
    np.testing.assert_allclose(
        scores.variance_explained, 1 - analysis.pooled.ratio(errors, spreads), atol=1e-4
    )
    assert scores.l0.mean() == pytest.approx((h > 0).sum(1).mean())
    survey = features.survey(sae, stream, TEST, {"third": np.arange(stream.count()) % 3 == 0})
    np.testing.assert_allclose(survey["mean"], h.mean(0), atol=1e-4)
    assert survey.correlation[0, 3] == pytest.approx(np.corrcoef(h[:, 3], labels)[0, 1], abs=1e-4)


@pytest.mark.slow
def test_probes_of_a_stream_are_those_of_its_tokens(corpus, stream, windows):
    x, documents = expected(windows)
    names = {" John": 0, " Mary": 1, " to": 2}
    word = corpus.labels(lambda document: [names.get(token, -1) for token in document.tokens])
    targets = {"word": word, "odd": np.arange(len(corpus)) % 2}
    recipe = analysis.ProbeRecipe(updates=60)
    probes = analysis.fit_probes(stream, targets, ~TEST, recipe)
    tokens = analysis.Activations(x[~TEST[documents], None, None], stream.origin, (2,))
    flat = {"word": word, "odd": documents % 2}
    flat_train = {name: y[~TEST[documents], None, None] for name, y in flat.items()}
    plain = analysis.fit_probes(tokens, flat_train, np.ones(len(tokens), bool), recipe)
    assert probes.direction("word", 2, 1) @ plain.direction("word", 2, 1) > 0.999

    scores = probes.score(stream, targets, TEST)
    (layer,) = probes.networks["odd"]
    right = (x @ np.array(layer.weight[0, :, 0]) + float(layer.bias[0, 0]) > 0) == flat["odd"]
    own = scores.example.values
    assert TEST[own].all()
    by_document = analysis.pooled.ratio(
        np.bincount(documents, right)[own], np.bincount(documents)[own]
    )
    np.testing.assert_allclose(scores.accuracy.sel(target="odd", step=2), by_document)
    guesses = probes.top(stream, "word", 1, TEST)[:, 0, 0]
    np.testing.assert_array_equal(guesses >= 0, TEST[documents])
    accuracy = (guesses == word)[TEST[documents] & (word >= 0)].mean()
    assert scores.accuracy.sel(target="word").mean() == pytest.approx(accuracy)
    assert accuracy > scores.majority.sel(target="word").mean()


def test_a_class_has_a_direction_that_a_shift_of_all_weights_leaves_alone():
    from analysis.fitted.probes import Layer

    def probes(weight, counts):
        network = [Layer(weight[None], np.zeros((1, weight.shape[1])))]
        return analysis.Probes(analysis.Origin(), (5,), {"y": network}, {"y": np.array([counts])})

    shifted = probes(np.eye(4) + RNG.normal(size=(4, 1)), [3, 1, 0, 2])
    np.testing.assert_allclose(
        shifted.direction("y", 5, 1), np.array([-1, 2, 0, -1]) / 6**0.5, atol=1e-9
    )
    binary = probes(np.array([[3.0], [4.0]]), [1, 1])
    assert (
        binary.direction("y", 5).tolist() == (-binary.direction("y", 5, 0)).tolist() == [0.6, 0.8]
    )
    for label in (None, 2, -1):
        with pytest.raises(iv.InputError, match=r"training saw, \[0 1 3\]"):
            shifted.direction("y", 5, label)


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_top_examples_are_the_highest_windows_and_stay_text(sae, stream, windows, tmp_path):
    found = features.top_examples(sae, stream, [7, 3, 39], top=4)
    by_window = [encoded(sae, seen["resid_post", 2][1:].numpy()) for *_, seen in windows]
    for feature in (7, 3):
        own, peaks = found.examples.sel(feature=feature), [h[:, feature].max() for h in by_window]
        np.testing.assert_allclose(own.peak, sorted(peaks)[::-1][:4], atol=1e-4)
        for rank, window in enumerate(own.window.values):
            h, (document, ids, _) = by_window[window][:, feature], windows[window]
            np.testing.assert_allclose(own.activation[rank, 1 : len(ids)], h, atol=1e-4)
            assert own.document[rank] == document
            assert "".join(own.token[rank].values) == stream.model.vocabulary.decode(ids)
    assert (found.examples.document.sel(feature=39) == -1).all()
    assert "never active" in found.html()

    marked_up = llm_jax.Corpus.of(stream.model, [MARKUP])
    text = analysis.stream(stream.model, marked_up, "resid_post", layer=2)
    features.top_examples(sae, text, range(8)).save(tmp_path / "a.html", before=99, after=99)
    page = Page((tmp_path / "a.html").read_text())
    assert MARKUP.replace("\u202e", "\\u202e") in page.text
    assert "script" not in page.tags
    with pytest.raises(iv.InputError, match="already exists"):
        found.save(tmp_path / "a.html")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "neox", "llama2", "gemma2"])
def test_promoted_tokens_are_those_of_the_modules_after_the_site(family, tmp_path):
    torch = pytest.importorskip("torch")
    folder = decoders.write_checkpoint(tmp_path, family)
    model, theirs = convert.load(folder), decoders.Hooked(folder)
    body, (before, after) = theirs.model.base_model, list(theirs._modules())[1]
    norm = next(getattr(body, n) for n in ("ln_f", "final_layer_norm", "norm") if hasattr(body, n))

    def change(module, x):
        """A module without its bias. A norm's own division is a positive factor."""
        return module(x) - module(0 * x)

    for site, width in {"resid_post": 24, "z": 48 if "a2" in family else 24, "mlp_post": 0}.items():
        origin = analysis.Origin.of(model, site, {"layer": 1})
        sae = random_autoencoder(origin, width or model.config.neurons)
        x = torch.tensor(sae.decoder[5])
        if site != "resid_post":
            x = change(before[site], x)
            if family == "gemma2":
                x = change(after["attn_out" if site == "z" else "mlp_out"], x)
        logits = theirs.model.get_output_embeddings()(change(norm, x)).numpy()
        logits, order = logits - logits.mean(), np.argsort(-logits)
        found = features.promoted(sae, model, 5, top=3).sel(feature=5)
        assert found.token.values.tolist() == [order[:3].tolist(), order[::-1][:3].tolist()]
        factors = found.logit.values / logits[found.token.values]
        np.testing.assert_allclose(factors, abs(factors[0, 0]), rtol=1e-4)
        if family == "llama2" and site == "resid_post":
            assert factors[0, 0] == pytest.approx((1 / 24 + 1e-3) ** 0.5, rel=1e-4)
    queries = random_autoencoder(
        analysis.Origin.of(model, "q", {"layer": 1}), model.config.head_width
    )
    with pytest.raises(iv.InputError, match="not added to the residual stream"):
        features.promoted(queries, model, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("site", "ablation"), [("resid_post", "zero"), ("z", "mean")])
def test_the_loss_recovered_is_that_of_hooks(gemma, hooked, corpus, windows, site, ablation):
    import torch

    text = analysis.stream(gemma, corpus, site, layer=2)
    sae, (x, documents) = random_autoencoder(text.origin, text.width), expected(windows, site)
    nothing = x[TEST[documents]].mean(0) * (ablation == "mean")

    def loss(replace):
        def hook(at, layer, x):
            if (at, layer) == (site, 2):
                x[1:] = torch.tensor(replace(x[1:].flatten(1).numpy())).reshape(x[1:].shape)

        tested = (ids for document, ids, _ in windows if TEST[document])
        return -np.concatenate(
            [hooked(x, hook)[0][range(len(x) - 1), x[1:]] for x in tested]
        ).mean()

    clean, spliced, ablated = map(
        loss,
        [
            lambda x: x,
            lambda x: encoded(sae, x) @ sae.decoder + sae.centre,
            lambda x: 0 * x + nothing,
        ],
    )
    found = features.loss_recovered(sae, text, TEST, ablation=ablation)
    np.testing.assert_allclose(
        found["mean"][:4], [clean, spliced, ablated, spliced - clean], atol=1e-5
    )
    recovered = found["mean"].sel(measure="recovered")
    assert recovered == pytest.approx((ablated - spliced) / (ablated - clean), rel=5e-3)
    assert found.low[0] < clean < found.high[0]
    assert np.average(found.loss.sel(run="spliced"), weights=found.tokens) == pytest.approx(spliced)


@pytest.mark.slow
def test_a_published_autoencoder_is_read_with_its_own_scaling(
    gemma, corpus, hooked, windows, tmp_path
):
    import torch

    settings = {"architecture": "jumprelu", "normalize_activations": "constant_norm_rescale"}
    jumping = Autoencoder.load(published.saelens(tmp_path, "blocks.2.hook_resid_post", **settings))
    stream = analysis.stream(gemma, corpus, jumping.site, **jumping.where)
    own = published.tensors(24, "b_enc", "threshold")

    def by_hand(x):
        scale = 24**0.5 / np.linalg.norm(x, axis=-1, keepdims=True)
        h = (scale * x - own["b_dec"]) @ own["W_enc"] + own["b_enc"]
        h = h * (h > own["threshold"])
        return h, (h @ own["W_dec"] + own["b_dec"]) / scale

    def hook(site, layer, x):
        if (site, layer) == ("resid_post", 2):
            x[1:] = torch.tensor(by_hand(x[1:].numpy())[1])

    x, _ = expected(windows)
    h, rebuilt = by_hand(x)
    explained = 1 - ((rebuilt - x) ** 2).sum() / ((x - x.mean(0)) ** 2).sum()
    scores = features.reconstruction(jumping, stream).mean()
    assert scores.variance_explained == pytest.approx(explained, abs=1e-4)
    view = features.top_examples(jumping, stream, [7, 3], top=4)
    assert view.promoted.token.shape == (2, 2, 10)
    found = view.examples.sel(feature=3)
    assert (found.peak[0], found.rate) == pytest.approx((h[:, 3].max(), (h[:, 3] > 0).mean()), 1e-4)
    losses = [hooked(ids, hook)[0][range(len(ids) - 1), ids[1:]] for _, ids, _ in windows]
    spliced = features.loss_recovered(jumping, stream)["mean"].sel(measure="spliced")
    assert spliced == pytest.approx(-np.concatenate(losses).mean(), abs=1e-5)


def test_mistakes_are_named(gemma, llama, corpus, stream, sae):
    other = dataclasses.replace(sae, origin=analysis.Origin.of(llama, "resid_post", {"layer": 2}))
    by_token, labels = np.ones(stream.count(), bool), np.zeros(len(corpus), int)
    mistakes = {
        "Make a corpus": lambda: analysis.stream(gemma, TEXTS, "resid_post"),
        "cannot read 'pattern'": lambda: analysis.stream(gemma, corpus, "pattern"),
        "not by position": lambda: analysis.stream(gemma, corpus, "z", position=1),
        "layer is a number from 0 to 3": lambda: analysis.stream(gemma, corpus, "z", layer=4),
        "split by document": lambda: analysis.fit_probes(stream, {"y": labels}, by_token),
        "each of the 24 documents": lambda: analysis.fit_probes(stream, {"y": labels[1:]}, TEST),
        "Document 0 has": lambda: analysis.fit_probes(stream, {"y": [[0] * 99] * 24}, TEST),
        "another model": lambda: features.loss_recovered(other, stream),
        "width 7": lambda: features.survey(random_autoencoder(stream.origin, 7), stream),
        "numbered 0 to 39": lambda: features.top_examples(sae, stream, 40),
    }
    for message, call in mistakes.items():
        with pytest.raises(iv.InputError, match=message):
            call()
