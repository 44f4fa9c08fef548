"""`fit_edit`: fits an edit's arrays with Adam, and scores them on examples that it did not see."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr
from jaxtyping import Array, Bool, Float, Int
from pydantic import Field, PositiveFloat, PositiveInt

import interventions as iv
from analysis.activations.reading import held_out as draw_held_out
from analysis.learned.kinds import Learnable, Params
from analysis.learned.result import LearnedEdit
from interventions.extend import (
    WHOLE,
    Identity,
    Minibatches,
    Out,
    Progress,
    Settings,
    digest,
    flatten,
    require_model,
    resumable,
    traced,
)

Control = Literal["random", "shuffled labels", "untrained model"]
Score = Callable[[Any, Any], Array]
_CONTROLS, _HELD_OUT = get_args(Control), 0.25


class EditRecipe(Settings):
    """How an edit is fitted: by Adam, at a `rate` that falls to 0 along a cosine."""

    updates: Annotated[int, Field(gt=0, le=10_000_000)] = 200
    batch: PositiveInt = 16
    rate: PositiveFloat = 0.1


def fit_edit(
    model: Any,
    data: Any,
    learnable: Learnable,
    *,
    held_out: Bool[Any, "example"] | None = None,
    objective: Score | None = None,
    success: Score | None = None,
    controls: Control | Sequence[Control] = _CONTROLS,
    recipe: EditRecipe | None = None,
    steps: int | None = None,
    seed: int = 0,
    precision: str = "highest",
    devices: Sequence[jax.Device] | None = None,
    progress: Progress | None = None,
    out: Out = None,
) -> LearnedEdit:
    """Fits an edit so that it raises an objective, and scores it beside its controls.

    Args:
        model: As for `sweep`, like all arguments that are not described here.
        data: Examples whose answers are those that the edited runs should give.
        learnable: From `das`, `mask` or `steering`; or a `Learnable` of your own.
        held_out: Marks the examples to test on. By default a quarter, chosen so that copies of one
            example stay together.
        objective: `fn(output, example)`, to raise. By default the answer's log-probability.
        success: `fn(output, example)`, true or false. By default, whether the answer is the
            likeliest; its mean is then the interchange intervention accuracy.
        controls: "random" is a subspace, mask or vector of the learned one's size. The two others
            are fits of their own: to other training examples' labels, and of an untrained model.
            All are scored on the true labels.
        recipe: How to fit.
        seed: For the split, the start, the batches and the controls.
        out: A folder for the state of each fit. The same call resumes from it.
    """
    require_model(model)
    if not isinstance(learnable, Learnable):
        raise iv.InputError(f"Expected a Learnable, such as das(...), not {learnable!r:.60}.")
    controls = (controls,) if isinstance(controls, str) else tuple(controls)
    if unknown := [name for name in controls if name not in _CONTROLS]:
        raise iv.InputError(
            f"There is no control {unknown[0]!r}. {iv.suggest(unknown[0], _CONTROLS)}"
        )
    if objective is None:
        objective, success = (
            getattr(data, "likelihood", None),
            success or getattr(data, "success", None),
        )
    if not callable(objective):
        raise iv.InputError("There is nothing to fit to. Pass objective=, or prompts with answers.")
    options: dict[str, Any] = {
        "steps": steps,
        "seed": seed,
        "precision": precision,
        "devices": devices,
    }
    fitter = _Fitter(learnable, objective, recipe or EditRecipe(), options, out)
    batches = fitter.batches(model, data)
    is_held_out = _split(batches, held_out, seed)
    train, rng = np.flatnonzero(~is_held_out), np.random.default_rng([seed, 1])
    own = np.arange(batches.count)

    fits, skipped = {"learned": (model, data, own)}, {}
    if "shuffled labels" in controls:
        labels = own.copy()
        labels[train] = rng.permutation(train)
        relabelled = data.with_answers_of(labels) if hasattr(data, "with_answers_of") else data
        if _labels_differ(batches, objective, labels):
            fits["shuffled labels"] = model, relabelled, labels
        else:
            skipped["shuffled labels"] = "all the training examples have the same label."
    if "untrained model" in controls:
        if hasattr(model, "untrained"):
            fits["untrained model"] = model.untrained(seed), data, own
        else:
            skipped["untrained model"] = "the model has no method untrained(seed)."

    params, losses = {}, {}
    for turn, (name, (subject, examples, labels)) in enumerate(fits.items()):
        report = functools.partial(_overall, progress, turn, len(fits))
        mine = batches if name == "learned" else fitter.batches(subject, examples)
        targets = jax.tree.map(lambda x, labels=labels: x[labels], batches.examples)
        params[name], losses[name] = fitter.fit(mine, targets, train, report)

    edits = {"learned": learnable.edit(params["learned"])}
    if "random" in controls:
        edits["random"] = learnable.edit(learnable.random(params["learned"], rng))
    if "shuffled labels" in params:
        edits["shuffled labels"] = learnable.edit(params["shuffled labels"])
    if learnable.whole:
        edits["whole site"] = learnable.whole
    scores = _scored(model, data, edits, objective, success, options)
    if "untrained model" in params:
        theirs = {"untrained model": learnable.edit(params["untrained model"])}
        twin = _scored(fits["untrained model"][0], data, theirs, objective, success, options)
        scores = xr.concat([scores, twin.drop_sel(run="unedited")], "run")
    scores = scores.assign(loss=("update", losses["learned"]))
    scores = scores.assign_coords(held_out=("example", is_held_out))
    return LearnedEdit(params["learned"], scores, Identity.of(model).hashed(), skipped)


@dataclasses.dataclass
class _Fitter:
    """What the fit and its controls share."""

    learnable: Learnable
    objective: Score
    recipe: EditRecipe
    options: dict[str, Any]
    out: Out

    def batches(self, model: Any, data: Any) -> Minibatches:
        """Checks the edit on a model and data."""
        start, rng = self.learnable.start, np.random.default_rng([self.options["seed"], 0])
        weights = start(model, data, self.options["steps"], rng) if callable(start) else start
        if (
            not isinstance(weights, dict)
            or not weights
            or not all(isinstance(n, str) for n in weights)
        ):
            raise iv.InputError("A Learnable starts from a dict of arrays, by name.")
        weights = {name: np.asarray(x, np.float32) for name, x in weights.items()}

        def edit_of(given: tuple[Params, Array]) -> iv.Edit:
            return self.learnable.edit(self.learnable.during(*given))

        given = weights, np.float32(0)
        return Minibatches(model, data, edit_of, given, size=self.recipe.batch, **self.options)

    def fit(
        self,
        batches: Minibatches,
        targets: Any,
        train: Int[np.ndarray, "example"],
        report: Progress,
    ) -> tuple[Params, Float[np.ndarray, "update"]]:
        """Returns the edit's arrays, and the loss at each update."""
        recipe, learnable, seed = self.recipe, self.learnable, self.options["seed"]
        optimizer = optax.adam(optax.cosine_decay_schedule(recipe.rate, recipe.updates))
        size = min(recipe.batch, len(train))
        shares = ((np.arange(batches.size) < size) / size).astype(np.float32)

        def loss(weights: Params, done: Array, model: Any, means: Any, batch: Any) -> Array:
            rows, held, labelled = batch
            outputs = batches.outputs(model, (weights, done), rows, held, means)
            total = -(shares * jax.vmap(self.objective)(outputs, labelled)).sum()
            penalty = learnable.penalty
            return total + penalty(learnable.during(weights, done)) if penalty else total

        @jax.jit
        def update(learned: Any, *given: Any) -> tuple[Any, Array, Array]:
            value, gradient = jax.value_and_grad(loss)(learned[0], *given)
            change, moments = optimizer.update(gradient, learned[1])
            return (
                (optax.apply_updates(learned[0], change), moments),
                value,
                optax.tree.norm(gradient),
            )

        held, weights = batches.held(train), batches.params[0]

        def arguments(number: int) -> tuple[Any, ...]:
            drawn = np.random.default_rng([seed, 2, number]).choice(len(train), size, replace=False)
            drawn = np.resize(drawn, batches.size)
            parts = ((train, held), drawn), (targets, train[drawn])
            (rows, own), labelled = (
                jax.tree.map(lambda x, at=at: x[at], tree) for tree, at in parts
            )
            done = np.float32(number / recipe.updates)
            return done, batches.model, batches.means, batches.place((rows, own, labelled))

        learned = weights, optimizer.init(weights)
        structure, names, work = jax.tree.structure(learned), list(flatten(learned)), {}
        if self.out is not None:
            work = recipe.model_dump() | {
                "seed": seed,
                "model": Identity.of(batches.model).hashed(),
            }
            work["loss"] = traced(loss, weights, *arguments(0), gradients=True)
            work["data"] = digest([train, targets, weights, held, batches.means])
        start = {"done": np.array(0), "losses": np.zeros(recipe.updates, np.float32)}
        with resumable(self.out, "edit", work, start | flatten(learned)) as state:
            learned = batches.place(
                jax.tree.unflatten(structure, [state[name] for name in names]), WHOLE
            )
            for number in range(int(state["done"]), recipe.updates):
                report(number, recipe.updates)
                learned, value, steepness = update(learned, *arguments(number))
                if not np.isfinite([value, steepness]).all():
                    raise iv.InputError(
                        f"The loss is not finite at update {number}. Lower the rate."
                    )
                state["losses"][number] = value
                state.commit(done=np.array(number + 1), **flatten(learned))
        report(recipe.updates, recipe.updates)
        if all(np.array_equal(x, learned[0][name]) for name, x in weights.items()):
            raise iv.InputError(
                "No update changed the edit's arrays. Either the edit cannot reach the objective, "
                "or that has no gradient, as with an argmax or a count."
            )
        return jax.device_get(learnable.finished(jax.device_get(learned[0]))), state["losses"]


def _overall(progress: Progress | None, turn: int, fits: int, done: int, total: int) -> None:
    if progress:
        progress(turn * total + done, fits * total)


def _split(batches: Minibatches, given: Any, seed: int) -> Bool[np.ndarray, "example"]:
    """Returns the examples to hold out."""
    if given is None:
        inputs = getattr(batches.examples, "tokens", batches.examples)
        keys = [digest(jax.tree.map(lambda x, n=n: x[n], inputs)) for n in range(batches.count)]
        distinct, kind = np.unique(keys, return_inverse=True)
        return draw_held_out(len(distinct), share=_HELD_OUT, seed=seed)[kind]
    marks = np.asarray(given)
    if marks.dtype != bool or marks.shape != (batches.count,) or marks.all() or not marks.any():
        raise iv.InputError(
            f"held_out is true or false for each of the {batches.count:,} examples, and not all "
            "the same."
        )
    return marks


def _labels_differ(
    batches: Minibatches, objective: Score, labels: Int[np.ndarray, "example"]
) -> bool:
    """Says whether any example scores one made-up output differently with another's labels."""
    first = jax.tree.map(lambda x: x[0], batches.examples)
    like = jax.eval_shape(lambda m: m.readout(m.init(first), first, iv.Tap()), batches.model)
    rng = np.random.default_rng(0)
    output = jax.tree.map(lambda x: jnp.asarray(rng.normal(size=x.shape), x.dtype), like)
    values = np.asarray(jax.lax.map(lambda example: objective(output, example), batches.examples))
    if values.shape != labels.shape:
        raise iv.InputError(f"The objective must return one number, not shape {values.shape[1:]}.")
    return bool((values != values[labels]).any())


def _scored(
    model: Any,
    data: Any,
    edits: dict[str, iv.Edit],
    objective: Score,
    success: Score | None,
    options: dict[str, Any],
) -> xr.Dataset:
    """Returns every example's scores, unedited and under each edit."""
    scores = {"objective": objective} | ({"success": success} if success else {})

    def metrics(output: Any, example: Any, unedited: Any) -> dict[str, Array]:
        return {name: score(output, example) for name, score in scores.items()}

    ran = iv.sweep(model, data, list(edits.values()), metrics=metrics, **options)
    by_run = {
        name: (("run", "example"), np.vstack([ran[f"baseline_{name}"], ran[name].T]))
        for name in scores
    }
    found = xr.Dataset(by_run, {"run": ["unedited", *edits], "example": ran.example.values})
    return found.assign(objective=found.objective.astype(float))
