"""`stream`: one site's activations over a corpus, computed as they are read and then let go."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int, PyTree

import interventions as iv
from analysis.activations import text
from analysis.activations.origin import Origin
from analysis.activations.reading import Activations, on_disk
from analysis.activations.shuffling import shuffled_batches
from analysis.activations.text import Corpus, Documents, Windows
from interventions.extend import Causal, fetch, hosts, meshes, require_model, step_axis

_TOKENS_ON_CPU, _TOKENS_ON_ACCELERATOR, _MOST_BYTES_IN_A_BLOCK = 1024, 16_384, 256 << 20


class Block(NamedTuple):
    """The counted tokens of some whole windows: their numbers, and their activations."""

    tokens: Int[np.ndarray, "token"]
    values: Float[np.ndarray, "token step width"]


class LabelledTokens(NamedTuple):
    """Tokens that have a label, each as an example of one position, and their numbers."""

    activations: Activations
    targets: dict[str, Int[np.ndarray, "token 1 1"]]
    tokens: Int[np.ndarray, "token"]


class _Place(NamedTuple):
    """A site, its layers in order, and the indices to keep along each axis after `position`."""

    site: str
    layers: tuple[int, ...]
    picks: tuple[tuple[int, ...] | None, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    """What `stream` returns. Probes, autoencoders and `features` take it in place of `Activations`.

    Its examples are the corpus's documents, and its steps are layers.
    """

    model: Any
    corpus: Corpus
    origin: Origin
    where: Mapping[str, Any]
    width: int
    _place: _Place
    _kept: Float[np.ndarray, "token step width"] | None = None

    @property
    def site(self) -> str:
        """What it reads."""
        return self._place.site

    @property
    def steps(self) -> tuple[int, ...]:
        """The layers that it reads."""
        return self._place.layers

    def __len__(self) -> int:
        return len(self.corpus)

    def __repr__(self) -> str:
        return (
            f"Stream of {self.site} at layers {list(self.steps)}: {len(self):,} documents, "
            f"{self.count():,} tokens, width {self.width}"
        )

    def count(self, chosen: Documents | None = None) -> int:
        """Returns how many tokens count in all or the chosen documents."""
        return int(self.corpus.window_counts[text.windows_in(self.corpus, chosen)].sum())

    def kept(self) -> "Stream":
        """Runs the model once, and returns a stream that reads the result from a temporary file."""
        values = on_disk((int(self.corpus.offsets[-1]), len(self.steps), self.width))
        for block in self.blocks():
            values[block.tokens] = block.values
        return dataclasses.replace(self, _kept=values)

    def blocks(self, chosen: Documents | None = None) -> Iterator[Block]:
        """Yields every counted token of all or the chosen documents once, in no fixed order."""
        return self._blocks(text.windows_in(self.corpus, chosen))

    def draws(
        self, chosen: Documents | None, size: int, count: int, rng: np.random.Generator
    ) -> Iterator[Float[np.ndarray, "vector width"]]:
        """Yields `count` shuffled batches of vectors, from as many passes as that takes."""
        windows = text.windows_in(self.corpus, chosen)

        def one_pass() -> Iterator[np.ndarray]:
            return (
                b.values.reshape(-1, self.width) for b in self._blocks(rng.permutation(windows))
            )

        vectors = self.count(chosen) * len(self.steps)
        return shuffled_batches(one_pass, (vectors, self.width), size, count, rng)

    def labelled(self, targets: Mapping[str, Any], chosen: Documents | None) -> LabelledTokens:
        """Keeps the chosen documents' labelled tokens in a temporary file, and no others."""
        corpus = self.corpus
        tokens = text.tokens_in(corpus, text.windows_in(corpus, chosen))
        labels = {name: text.by_token(corpus, name, x)[tokens] for name, x in targets.items()}
        for name, classes in labels.items():
            if (classes < 0).all():
                raise iv.InputError(
                    f"{name!r} has no label in these documents, or only at their first tokens. "
                    "Those count only after a BOS: read the corpus with bos=True."
                )
        used = np.any([classes >= 0 for classes in labels.values()], 0)
        tokens = tokens[used]
        values = on_disk((len(tokens), len(self.steps), 1, self.width))
        for block in self._blocks(np.unique(text.windows_of(corpus, tokens))):
            places = np.searchsorted(tokens, block.tokens).clip(max=len(tokens) - 1)
            wanted = tokens[places] == block.tokens
            values[places[wanted], :, 0] = block.values[wanted]
        return LabelledTokens(
            Activations(values, self.origin, self.steps),
            {name: classes[used, None, None] for name, classes in labels.items()},
            tokens,
        )

    def _blocks(self, windows: Windows) -> Iterator[Block]:
        if self._kept is None:
            yield from self._computed(windows)
            return
        size = max(_TOKENS_ON_CPU // int(self.corpus.window_counts.max()), 1)
        for first in range(0, len(windows), size):
            tokens = text.tokens_in(self.corpus, windows[first : first + size])
            yield Block(tokens, np.asarray(self._kept[tokens]))

    def _computed(self, windows: Windows) -> Iterator[Block]:
        mesh = meshes.mesh_for(self.model, None)
        on_cpu = mesh.devices.flat[0].platform == "cpu"
        fitting = _MOST_BYTES_IN_A_BLOCK // (4 * len(self.steps) * self.width)
        tokens = min(_TOKENS_ON_CPU if on_cpu else _TOKENS_ON_ACCELERATOR, fitting)
        rows = max(tokens // self.corpus.row_size, 1) * mesh.shape[meshes.LANE]
        whole, by_row = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), (meshes.LANE,)))
        model = jax.tree.map(
            lambda x: x if meshes.mesh_of(x) == mesh else hosts.place(x, whole), self.model
        )
        place = functools.partial(jax.tree.map, lambda x: hosts.place(x, by_row))
        launched = (
            (numbers, _activations(self._place, model, place(batch)))
            for batch, numbers in self.corpus.packed(windows, rows)
        )
        # The devices work on the next batch while this one is used.
        for current, _ in itertools.pairwise(itertools.chain(launched, [None])):
            numbers, found = current  # type: ignore[misc]
            block = Block(numbers[numbers >= 0], fetch(found)[numbers >= 0])
            if not (finite := np.isfinite(block.values).all((1, 2))).all():
                document = text.documents_of(self.corpus, block.tokens[~finite])[0]
                raise iv.InputError(
                    f"The activations hold NaN or infinity, first near document {document}. Check "
                    "the weights, or load the model in float32."
                )
            yield block


def stream(model: iv.Model, corpus: Corpus, site: str, **where: Any) -> Stream:
    """Returns a site's activations at every counted token of a corpus. Nothing runs yet.

    Whatever reads the stream runs the model, up to the site and no further.

    Args:
        model: A decoder.
        corpus: From `llm_jax.read_corpus` or `llm_jax.Corpus.of`.
        site: Any with one vector for each token. Heads are laid end to end, in order.
        **where: `layer`, and any other axis of the site but `position`. Each takes a number, a
            list, a range or a slice, and by default selects all.
    """
    require_model(model)
    if not isinstance(corpus, Corpus) or not isinstance(model, Causal):
        raise iv.InputError(
            f"stream takes a decoder and a corpus, not {type(model).__name__} and "
            f"{type(corpus).__name__}. Make a corpus with llm_jax.read_corpus(model, path), or "
            "llm_jax.Corpus.of(model, texts). For prompts or puzzles, use collect."
        )
    corpus.require_tokens_of(model)
    layer = step_axis(model.sites)
    fit = [n for n, s in model.sites.items() if s.loops and s.axes[0] == "position"]
    if site not in fit:
        raise iv.InputError(f"A stream cannot read {site!r}. It reads: {', '.join(fit)}.")
    inner = model.sites[site].loops[1:]
    axes = (*inner, *model.sites[site].axes[1:])
    if strange := where.keys() - {layer, *axes}:
        raise iv.InputError(
            f"A stream of {site} reads every token, and selects by {', '.join([layer, *axes])}; "
            f"not by {strange.pop()}."
        )
    batch, _ = next(corpus.packed(np.arange(1), 1))
    example = jax.tree.map(lambda x: x[0], batch)
    sizes = jax.eval_shape(
        lambda model, example: _step(model, model.init(example), example, 0, site)[1],
        model,
        example,
    ).shape[1:]
    lengths = {layer: model.num_steps} | dict(zip(axes, sizes, strict=True))
    chosen = {axis: _selected(axis, where.get(axis), n) for axis, n in lengths.items()}
    if several := [axis for axis in inner if len(chosen[axis] or range(lengths[axis])) > 1]:
        raise iv.InputError(f"A stream of a looped model reads one {several[0]}, as in layer=0.")
    _require_tapped(model.sites[site], site, chosen, lengths)
    width = math.prod(len(chosen[axis] or range(lengths[axis])) for axis in axes)
    # One place gets one origin, however it was written.
    where = {axis: x[0] if len(x) == 1 else list(x) for axis, x in chosen.items() if x}
    layers = chosen.pop(layer) or tuple(range(model.num_steps))
    place = _Place(site, layers, tuple(chosen.values()))
    return Stream(model, corpus, Origin.of(model, site, where), where, width, place)


def _require_tapped(site: iv.Site, name: str, chosen: Any, lengths: dict[str, int]) -> None:
    """Refuses a selection with layers that lack the site."""
    exists = site.exists([lengths[loop] for loop in site.loops])
    if not exists[np.ix_(*(chosen[loop] or range(lengths[loop]) for loop in site.loops))].all():
        raise iv.InputError(f"{name!r} is only in {site.where_it_is}. Select among those.")


def _selected(axis: str, selector: Any, size: int) -> tuple[int, ...] | None:
    """Returns the indices that a selector stands for, in order, or None for all."""
    if selector is None or (isinstance(selector, str) and selector == "all"):
        return None
    try:
        chosen = np.arange(size)[selector if isinstance(selector, slice) else np.array(selector)]
    except (IndexError, TypeError, ValueError):
        chosen = np.arange(0)
    if not chosen.size or chosen.ndim > 1 or isinstance(selector, bool):
        raise iv.InputError(
            f"{axis} is a number from 0 to {size - 1}, or a list, range or slice of them; "
            f"not {selector!r}."
        )
    return tuple(np.unique(chosen).tolist())


def _step(
    model: Any, carry: PyTree, example: PyTree, layer: Any, site: str
) -> tuple[PyTree, Array]:
    """Returns the carry that leaves a layer, and a site's activation in it."""
    at = {step_axis(model.sites): (layer := jnp.asarray(layer, jnp.int32))}
    tap = iv.Tap(lambda name, x, at: (x, {name: x}), at, watched=frozenset([site]))
    carry = model.step(carry, example, layer, tap)
    return carry, jnp.moveaxis(tap.kept[site], len(model.sites[site].loops) - 1, 0)


@functools.partial(jax.jit, static_argnums=0)
def _activations(
    place: _Place, model: Any, batch: PyTree
) -> Float[Array, "row position step width"]:
    *earlier, last = place.layers

    def step(carry: PyTree, example: PyTree, layer: Any) -> tuple[PyTree, Array]:
        carry, x = _step(model, carry, example, layer, place.site)
        for axis, pick in enumerate(place.picks, 1):
            x = x if pick is None else jnp.take(x, np.array(pick), axis)
        return carry, x.reshape(len(x), -1).astype(jnp.float32)

    def one_row(example: PyTree) -> Array:
        def advance(layer: Array, state: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
            carry, x = step(state[0], example, layer)
            # A layer that is not kept writes the place of the next one that is, before it does.
            return carry, state[1].at[(np.array(earlier, np.int32) < layer).sum()].set(x)

        carry = model.init(example)
        like = jax.eval_shape(step, carry, example, last)[1]
        kept = jnp.zeros((len(place.layers), *like.shape))
        carry, kept = jax.lax.fori_loop(0, last, advance, (carry, kept))
        # Outside the loop, XLA drops whatever comes after the site in its own layer too.
        return kept.at[-1].set(step(carry, example, last)[1]).swapaxes(0, 1)

    with jax.default_matmul_precision("highest"):
        return jax.vmap(one_row)(batch)
