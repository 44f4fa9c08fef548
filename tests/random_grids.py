"""Random edits with several `each`, which can also be written out one cell at a time."""

import itertools
from typing import NamedTuple

import numpy as np

import interventions as iv


class Along(NamedTuple):
    """An argument that is swept along a dimension."""

    dimension: str
    values: list


def scaled(x, params):
    return x * params["gain"] + params["shift"]


class RandomGrid:
    """A composed edit over up to three dimensions, on a model with these sites and axis lengths."""

    def __init__(self, rng, sizes, examples, others, *, prompts):
        self._rng, self._sizes, self._examples = rng, sizes, examples
        self._others, self._prompts = others, prompts
        self.lengths = dict(zip("abc", rng.integers(1, 4, 3).tolist(), strict=True))
        self._terms = [self._term(depth=0) for _ in range(rng.integers(1, 4))]

    def whole(self):
        def each(name, along):
            return iv.each(dict(enumerate(along.values)), name=along.dimension)

        return self._built(self._terms, each)

    def cells(self, dimensions):
        """Yields an edit for each cell, in the row-major order of these dimensions."""
        for indices in itertools.product(*(range(self.lengths[name]) for name in dimensions)):
            cell = dict(zip(dimensions, indices, strict=True))

            def one(name, along, cell=cell):
                value = along.values[cell[along.dimension]]
                # Only a swept position may be missing from a prompt.
                return iv.each({0: value}, name="alone") if name in ("position", "key") else value

            yield self._built(self._terms, one)

    def _built(self, terms, settle):
        def settled(name, value):
            if isinstance(value, Along):
                return settle(name, value)
            if name == "under":
                return self._built(value, settle)
            if type(value) is dict:
                return {key: settled(key, inner) for key, inner in value.items()}
            return value

        return iv.compose(*(getattr(iv, kind)(**settled("", given)) for kind, given in terms))

    def _pick(self, options):
        return options[self._rng.integers(len(options))]

    def _argument(self, draw, chance=0.5):
        if self._rng.random() > chance:
            return draw()
        name = self._pick("abc")
        return Along(name, [draw() for _ in range(self.lengths[name])])

    def _per_example(self, draw):
        if self._rng.random() < 0.2:
            return iv.per_example([draw() for _ in range(self._examples)])
        return draw()

    def _selector(self, axis, size):
        def index():
            return int(self._rng.integers(-size, size))

        if self._prompts and axis in ("position", "key"):
            own = iv.per_example([-1 - number % 2 for number in range(self._examples)])
            return lambda: self._pick([-1, -2, -3, [-2, -1], own])
        return lambda: self._per_example(lambda: self._pick([index(), [index(), index()], "all"]))

    def _term(self, depth):
        rng, argument, pick = self._rng, self._argument, self._pick
        site = argument(lambda: pick(list(self._sizes)), chance=0.3)
        first, *rest = (self._sizes[x] for x in (site.values if type(site) is Along else [site]))
        sizes = {a: n for a, n in first.items() if all(other.get(a) == n for other in rest)}
        axes = list(sizes)
        given = {a: argument(self._selector(a, sizes[a])) for a in axes if rng.random() < 0.5}
        if self._prompts and "position" in sizes:
            given["position"] = argument(self._selector("position", 0))
        steps = next((axis for axis in axes[:1] if axis in ("step", "layer")), None)
        width = sizes.get("width")

        def number():
            return self._per_example(lambda: float(rng.normal()))

        def sample():
            return self._per_example(lambda: int(rng.integers(4)))

        def basis():
            return rng.normal(size=(rng.integers(1, 4), width))

        def params():
            return {"gain": pick([2.0, 3, np.float32(4)]), "shift": rng.normal(size=pick([(), 1]))}

        kinds = ["zero", "mean", "resample", "restore", "patch", "patch", "noise", "apply"]
        kinds += ["add", "project_out"] * bool(width) + ["freeze"] * bool(steps)
        kind = pick(kinds + ["under", "under"] * (depth < 2) + ["knock_out"] * 4 * ("key" in sizes))
        if kind == "mean":
            given["over"] = argument(lambda: pick([None, *self._others]), chance=0.3)
        elif kind == "resample":
            given["sample"] = argument(sample)
        elif kind == "patch":
            given["donor"] = argument(lambda: pick([0, 1, *self._others]))
            if steps and rng.random() < 0.4:
                given[f"source_{steps}"] = argument(lambda: pick([None, 0, 1]))
            if width and rng.random() < 0.3:
                given["basis"] = argument(basis)
        elif kind == "under":
            kind, given["under"] = "patch", [self._term(depth + 1) for _ in range(pick([1, 2]))]
        elif kind == "noise":
            given |= {"scale": argument(number), "sample": argument(sample)}
        elif kind == "apply":
            by_key = {"gain": argument(number), "shift": np.ones(1)}
            given |= {"fn": scaled, "params": pick([by_key, argument(params)])}
        elif kind == "add":
            given["direction"] = argument(lambda: rng.normal(size=pick([width, 1])))
            given["strength"] = argument(number)
        elif kind == "project_out":
            given["basis"] = argument(basis)
        elif kind == "freeze":
            given[steps] = argument(lambda: int(rng.integers(sizes[steps])))
        elif kind == "knock_out":
            given["key"] = argument(self._selector("key", 0))
        pair = [axis for axis in axes if axis not in ("position", "key", "scored")][:2]
        if kind != "freeze" and len(pair) == 2 and rng.random() < 0.3:
            members = [(0, 0), (1, 0), (0, 1)]
            given["among"] = argument(lambda: pick([None, iv.places(pair, [pick(members)])]))
        return kind, {"site": site, **given}
