"""Fitted probes: a classifier for each target at each step, their scores, and their file."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
import xarray as xr
from jaxtyping import Array, Bool, Float, Int, Shaped

import interventions as iv
from analysis import geometry, pooled
from analysis.activations import text
from analysis.activations.origin import Origin
from analysis.activations.reading import Activations
from analysis.activations.streaming import Stream
from analysis.fitted import storage

# A class from 0 for each position, or -1 to leave it out. An axis of length 1 is repeated.
Labels = Shaped[np.ndarray, "example step position"]
Split = Bool[np.ndarray, "example"] | Bool[np.ndarray, "example position"]
SCORES = ("accuracy", "majority", "balanced_accuracy", "auc")


class Layer(NamedTuple):
    """An affine map for each step."""

    weight: Float[Array, "step inputs outputs"]
    bias: Float[Array, "step outputs"]


def logits(
    networks: Sequence[Sequence[Layer]], x: Float[Array, "step row width"]
) -> list[Float[Array, "step row class"]]:
    """Runs each target's one or two layers. With one output, it is class 1's logit over 0's."""
    # All first layers are one product, so x is read once however many targets there are.
    weight, bias = (jnp.concatenate(p, -1) for p in zip(*(n[0] for n in networks), strict=True))
    ends = list(itertools.accumulate(network[0].bias.shape[-1] for network in networks))
    found = []
    for network, h in zip(
        networks, jnp.split(x @ weight + bias[:, None], ends[:-1], -1), strict=True
    ):
        for layer in network[1:]:
            h = jax.nn.relu(h) @ layer.weight + layer.bias[:, None]
        found.append(jnp.pad(h, ((0, 0), (0, 0), (1, 0))) if h.shape[-1] == 1 else h)
    return found


def by_step(x: Shaped[np.ndarray, "example step position *rest"]) -> np.ndarray:
    """Returns [step, row, ...], where the rows are the positions of all examples."""
    return x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])


def examples_in(split: Split) -> Bool[np.ndarray, "example"]:
    """Says which examples have a position in a split."""
    return np.asarray(np.reshape(split, (len(split), -1)).any(1))


def chosen_labels(
    activations: Activations, targets: Mapping[str, Labels], split: Split
) -> dict[str, Int[np.ndarray, "example step position"]]:
    """Checks labels against activations, and returns them whole, with -1 where none counts."""
    shape, split, found = activations.values.shape[:3], np.asarray(split), {}
    if split.dtype != bool or split.shape not in (shape[:1], shape[::2]) or not split.any():
        raise iv.InputError(
            f"A split is a boolean mask of shape {shape[:1]} or {shape[::2]}, not all False."
        )
    chosen = split.reshape(len(split), 1, -1)
    inside = chosen & activations.counted[:, None]
    for name, given in targets.items():
        labels = np.asarray(given)
        fits = labels.ndim == 3 and all(
            n in (1, m) for n, m in zip(labels.shape, shape, strict=True)
        )
        if not fits or labels.dtype.kind not in "biu":
            raise iv.InputError(
                f"The labels of {name!r} must be whole numbers of shape {shape}, for example, "
                f"step and position; they are {labels.dtype}{list(labels.shape)}."
            )
        whole = np.broadcast_to(labels.astype(np.int32), shape)
        found[name] = np.where(inside, whole, -1)
        if (found[name] < 0).all() and ((whole >= 0) & chosen).any():
            raise iv.InputError(
                f"{name!r} has labels only at padding or at the first token, which counts only if "
                "it is selected by its number, 0."
            )
    return found


def shuffled(labels: Labels, *, seed: int = 0) -> Labels:
    """Deals each step's labels out at random among the positions that have one.

    A corpus's labels are dealt out among its documents, or among its tokens if they are by token.
    """
    rng, dealt = np.random.default_rng(seed), np.array(labels, np.int32)
    for step in [dealt] if dealt.ndim == 1 else dealt.swapaxes(0, 1):
        step[step >= 0] = rng.permutation(step[step >= 0])
    return dealt


@dataclasses.dataclass(frozen=True, eq=False)
class Probes:
    """What `fit_probes` returns. The weights act on raw activations.

    `counts` has, for each target, how often each class occurred in training.
    """

    origin: Origin
    steps: tuple[int, ...]
    networks: Mapping[str, Sequence[Layer]]
    counts: Mapping[str, Int[np.ndarray, "step class"]]

    def learned(self, target: str, step: int) -> bool:
        """Says whether training saw more than one class of this target at this step."""
        if target not in self.counts:
            raise iv.InputError(f"There is no probe {target!r}. {iv.suggest(target, self.counts)}")
        if step not in self.steps:
            raise iv.InputError(f"There is no probe for step {step}, only for {self.steps}.")
        return int(np.count_nonzero(self.counts[target][self.steps.index(step)])) > 1

    def direction(
        self, target: str, step: int, label: int | None = None
    ) -> Float[np.ndarray, "width"]:
        """Returns the unit vector along which a linear probe favours one class over the others.

        It is that class's weights minus the mean of the others that training saw. A class's weights
        alone would not do, since adding one vector to those of all changes no prediction. With two
        classes, `label` is 1 by default, and class 0 has the opposite direction.
        """
        if not self.learned(target, step):
            raise iv.InputError(f"{target!r} has one class at step {step}, so it has no direction.")
        (first, *others), at = self.networks[target], self.steps.index(step)
        if others:
            raise iv.InputError(f"Only a linear probe has a direction, and {target!r} is an MLP.")
        rows, seen = np.asarray(first.weight[at], float).T, self.counts[target][at] > 0
        if len(rows) == 1:
            rows, label = np.concatenate([0 * rows, rows]), 1 if label is None else label
        if not isinstance(label, int | np.integer) or label not in np.flatnonzero(seen):
            classes = np.array2string(np.flatnonzero(seen), threshold=20)
            raise iv.InputError(
                f"Each class of {target!r} has its own direction. Give label= one of those that "
                f"training saw, {classes}; not {label!r}."
            )
        rivals = seen & (np.arange(len(seen)) != label)
        return geometry.unit(rows[int(label)] - rows[rivals].mean(0))

    def subspace(self, target: str, step: int) -> Float[np.ndarray, "rank width"]:
        """Returns orthonormal rows that span all that a linear probe reads, for any classes."""
        first, *others = self.networks[target] if self.learned(target, step) else [None]
        if first is None or others or first.weight.shape[-1] == 1:
            return self.direction(target, step)[None]
        at = self.steps.index(step)
        rows = np.asarray(first.weight[at], float).T[self.counts[target][at] > 0]
        # Only the differences between the classes' scores count.
        return scipy.linalg.orth((rows[1:] - rows[0]).T).T

    def erase(self, model: iv.Model, site: str, at: Mapping[str, int], **where: Any) -> iv.Edit:
        """Returns the edit that projects out some targets' subspaces, each from its step."""
        self.origin.require(Origin.of(model, site, where), "This probe")
        if not isinstance(at, Mapping) or not at:
            example = {next(iter(self.networks)): self.steps[0]}
            raise iv.InputError(f"erase takes each target with its step or layer, as in {example}.")
        basis = np.concatenate([self.subspace(*pair) for pair in at.items()])
        return iv.project_out(site, basis, **where)

    def score(
        self, activations: Activations | Stream, targets: Mapping[str, Labels], test: Split
    ) -> xr.Dataset:
        """Scores the probes on a split. The mean of each score over `example` is its value.

        `majority` is the accuracy of always guessing the commonest class in training.
        `balanced_accuracy` guesses as if the classes were equally common. `auc` is for two
        classes. Where nothing can be scored, the scores are NaN and `reason` says why. A
        stream's examples are those of its documents that have a label.
        """
        self._check(activations, targets)
        examples, groups = None, None
        if isinstance(stream := activations, Stream):
            activations, targets, tokens = stream.labelled(targets, test)
            documents, test = text.documents_of(stream.corpus, tokens), np.ones(len(tokens), bool)
            examples, groups = np.unique(documents, return_inverse=True)
        assert isinstance(activations, Activations)
        labels = chosen_labels(activations, targets, test)
        tested = examples_in(test)
        examples = np.flatnonzero(tested) if examples is None else examples
        blocks = list(self._outputs(activations, list(targets), tested))
        scores = np.full((len(SCORES), len(examples), len(targets), len(self.steps)), np.nan)
        reasons = np.full(scores.shape[2:], "", object)
        for t, (target, parts) in enumerate(zip(targets, zip(*blocks, strict=True), strict=True)):
            for s, outputs in enumerate(np.concatenate(parts, axis=1)):
                truth = labels[target][tested, s]
                if not self.learned(target, self.steps[s]):
                    reasons[t, s] = "one class in training"
                elif len(np.unique(truth[truth >= 0])) < 2:
                    reasons[t, s] = "one class in testing"
                else:
                    scores[:, :, t, s] = _scores(outputs, truth, self.counts[target][s], groups)
        axes = ("example", "target", "step")
        return xr.Dataset(
            {name: (axes, values) for name, values in zip(SCORES, scores, strict=True)}
            | {"reason": (axes[1:], reasons.astype(str))},
            {"example": examples, "target": list(targets), "step": list(self.steps)},
        )

    def top(
        self,
        activations: Activations | Stream,
        target: str,
        count: int,
        chosen: Bool[np.ndarray, "example"],
    ) -> Int[np.ndarray, "chosen step position rank"]:
        """Returns up to `count` classes at each position of some examples, the likeliest first.

        A position that does not count has -1. For a stream the axes are [token, step, rank], over
        all the corpus's tokens like its labels, with -1 in the other documents too.
        """
        self._check(activations, [target])
        if isinstance(activations, Stream):
            kept, _, tokens = activations.labelled(
                {target: np.zeros(len(activations), int)}, chosen
            )
            own = self.top(kept, target, count, np.ones(len(tokens), bool))[:, :, 0]
            every = np.full((activations.corpus.offsets[-1], *own.shape[1:]), -1)
            every[tokens] = own
            return every
        blocks = self._outputs(activations, [target], chosen)
        ranked = [np.argsort(-outputs, kind="stable")[..., :count] for (outputs,) in blocks]
        counted = activations.counted[chosen][:, None, :, None]
        return np.where(counted, np.concatenate(ranked, axis=1).swapaxes(0, 1), -1)

    def _check(self, activations: Activations | Stream, targets: Iterable[str]) -> None:
        self.origin.require(activations.origin, "This probe")
        width = next(iter(self.networks.values()))[0].weight.shape[1]
        if (activations.steps, activations.width) != (self.steps, width):
            raise iv.InputError(f"The probes read steps {self.steps} at width {width}.")
        for target in targets:
            self.learned(target, self.steps[0])

    def _outputs(
        self, activations: Activations, targets: list[str], chosen: Bool[np.ndarray, "example"]
    ) -> Iterator[list[Float[np.ndarray, "step example position class"]]]:
        """Yields each target's logits, a block of examples at a time."""
        networks = [self.networks[target] for target in targets]
        for examples in activations.blocks(chosen):
            with jax.default_matmul_precision("highest"):
                found = _logits(networks, by_step(activations.read(examples)))
            shape = (len(self.steps), len(examples), activations.values.shape[2], -1)
            yield [np.asarray(outputs).reshape(shape) for outputs in found]

    def __repr__(self) -> str:
        return f"Probes of {self.origin.site} at {len(self.steps)} steps, for {list(self.networks)}"

    def save(self, path: storage.PathLike) -> None:
        """Writes a new safetensors file."""
        arrays = {}
        for t, (target, network) in enumerate(self.networks.items()):
            arrays[f"{t}.counts"] = self.counts[target]
            for n, layer in enumerate(network):
                arrays |= {f"{t}.{n}.{k}": np.asarray(v) for k, v in layer._asdict().items()}
        layers = {target: len(network) for target, network in self.networks.items()}
        about = {"steps": self.steps, "layers": layers}
        storage.write(path, "probes", storage.Stored(self.origin, about, arrays))

    @classmethod
    def load(cls, path: storage.PathLike) -> "Probes":
        """Reads what `save` wrote."""
        origin, about, arrays = storage.read(path, "probes")
        networks, counts = {}, {}
        for t, (target, layers) in enumerate(about["layers"].items()):
            counts[target] = arrays[f"{t}.counts"]
            networks[target] = [
                Layer(*(jnp.asarray(arrays[f"{t}.{n}.{k}"]) for k in Layer._fields))
                for n in range(layers)
            ]
        return cls(origin, tuple(about["steps"]), networks, counts)


_logits = jax.jit(logits)


def _scores(
    outputs: Float[np.ndarray, "example position class"],
    truth: Int[np.ndarray, "example position"],
    counts: Int[np.ndarray, "class"],
    groups: pooled.Groups,
) -> list[pooled.PerExample]:
    """Returns `SCORES` for one target and step. `counts` are its classes' in training."""
    evened = np.where(counts > 0, outputs - np.log(np.maximum(counts, 1)), -np.inf)
    binary = len(counts) == 2 and truth.max() == 1
    accuracy = pooled.mean(outputs.argmax(-1) == truth, truth >= 0, groups)
    return [
        accuracy,
        pooled.mean(counts.argmax() == truth, truth >= 0, groups),
        pooled.balanced_accuracy(evened.argmax(-1), truth, groups),
        pooled.auc(outputs[..., 1], truth, groups) if binary else np.nan * accuracy,
    ]
