"""Deep supervision: each update runs one step on a batch of slots that keep their puzzles."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from hrm_jax import tasks
from hrm_jax.base import PuzzleModel, PuzzleTable
from hrm_jax.baselines import build
from hrm_jax.grids import Grids
from hrm_jax.training.config import Run
from hrm_jax.training.losses import Batch, supervise
from hrm_jax.training.optimizers import schedule, sign_sgd_rows, weight_optimizer
from hrm_jax.training.start import attend_to_neighbours, attend_to_units
from interventions import InputError
from interventions.extend import hosts

_WHOLE, _SPLIT = PartitionSpec(), PartitionSpec("slot")


class Slots(NamedTuple):
    """What each place in the batch is working on."""

    example: Batch
    carry: PyTree
    steps: Int[Array, "slot"]
    halted: Bool[Array, "slot"]


class TrainState(NamedTuple):
    """All that a run needs to go on. Batches and random draws follow from the seed and `done`."""

    done: Int[Array, ""]
    model: PuzzleModel
    optimizer: optax.OptState
    average: nnx.State | None
    slots: Slots

    def trained_model(self) -> PuzzleModel:
        """Returns the model to use: the moving average of the weights, if the run keeps one."""
        if self.average is None:
            return self.model
        return _with(self.model, self.average)


class Trainer:
    """Trains on puzzles, with the batch split over the devices.

    `task` augments them. By default it is the one that they belong to.
    """

    def __init__(
        self,
        run: Run,
        puzzles: Grids,
        devices: list[jax.Device] | None = None,
        task: tasks.Task | None = None,
    ) -> None:
        devices = devices or jax.local_devices()
        if run.batch % (len(devices) * (run.microbatch or 1)):
            pieces = f" in microbatches of {run.microbatch}" if run.microbatch else ""
            raise InputError(
                f"batch = {run.batch} does not divide among {len(devices)} devices{pieces}."
            )
        nnx.eval_shape(lambda: build(run.model, nnx.Rngs(0))).check(puzzles)
        self.run, self.puzzles = run, puzzles
        self.task = task or tasks.of_puzzles(puzzles)(run.model)
        mesh = Mesh(np.array(devices), ("slot",))
        whole, split = NamedSharding(mesh, _WHOLE), NamedSharding(mesh, _SPLIT)
        self._layout = TrainState(whole, whole, whole, whole, split)  # type: ignore[arg-type]
        self._split = split
        self._update = jax.jit(
            functools.partial(update, run, mesh),
            in_shardings=(self._layout, split),
            out_shardings=(self._layout, whole),
            donate_argnums=0,
        )

    def start(self) -> TrainState:
        """Returns the state before the first update. Every slot is free."""
        run = self.run
        rngs = nnx.Rngs(run.seed)
        model = build(run.model, rngs)
        if run.init == "sudoku":
            attend_to_units(model, rngs.params())
        if run.init == "neighbours":
            attend_to_neighbours(model, rngs.params())
        weights = nnx.state(model, nnx.Param)
        batch = self.batch(0)
        free = jnp.ones(run.batch, bool)
        return TrainState(
            done=jnp.zeros((), jnp.int32),
            model=model,
            optimizer=weight_optimizer(run.optimizer, run.updates).init(weights),
            average=weights if run.optimizer.ema else None,
            slots=Slots(batch, jax.vmap(model.init)(batch), jnp.zeros(run.batch, jnp.int32), free),
        )

    def batch(self, done: int) -> Batch:
        """Returns the puzzles on offer after `done` updates. An epoch offers each one once."""
        size, count = self.run.batch, len(self.puzzles)
        epochs, places = np.divmod(np.arange(done * size, (done + 1) * size), count)
        order = np.concatenate(
            [_shuffle(self.run.seed, e, count)[places[epochs == e]] for e in np.unique(epochs)]
        )
        puzzles = self.puzzles[order]
        if self.run.data.augment:
            puzzles = self.task.augment(puzzles, np.random.default_rng([self.run.seed, 1, done]))
        return Batch(puzzles.tokens, puzzles.labels, puzzles.identifier)

    def advance(
        self, state: TrainState, updates: int, stop: Callable[[], bool] | None = None
    ) -> tuple[TrainState, dict[str, float]]:
        """Makes some updates. Returns mean losses, and accuracy and steps on halted slots.

        `stop` is asked after each update whether to return early.
        """
        first, logs = int(state.done), []
        placed = jax.tree.map(lambda layout, part: hosts.place(part, layout), self._layout, state)
        # Each update takes over the buffers of the one before, but not the caller's.
        state = jax.tree.map(jnp.copy, placed)
        for done in range(first, first + updates):
            # As in a sweep. By default a GPU or TPU would round float32 products to fewer bits.
            with jax.default_matmul_precision("highest"):
                state, log = self._update(state, hosts.place(self.batch(done), self._split))
            logs.append(log)
            # Stay one update ahead of the devices, so that the next batch is made meanwhile.
            jax.block_until_ready(logs[-2:-1])
            if stop and stop():
                break
        mean = jax.tree.map(lambda *values: float(np.mean(values)), *jax.device_get(logs))
        halted = mean.pop("halted") or np.nan
        return state, {name: v if "loss" in name else v / halted for name, v in mean.items()}


@functools.lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, count: int) -> Int[np.ndarray, "count"]:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)


def update(
    run: Run, mesh: Mesh, state: TrainState, offered: Batch
) -> tuple[TrainState, dict[str, Float[Array, ""]]]:
    """Makes one update. Slots that halted take their row of `offered`; the others ignore it."""
    slots = _refill(state.slots, offered, jax.vmap(state.model.init)(offered))
    max_steps = _max_steps(run, state.done)
    steps = slots.steps + run.objective.span
    weights, table = nnx.state(state.model, nnx.Param, PuzzleTable)
    grads, (carry, output, scores) = jax.shard_map(
        functools.partial(_gradients, run),
        mesh=mesh,
        in_specs=(_WHOLE, _SPLIT),
        out_specs=(_WHOLE, _SPLIT),
        check_vma=False,
    )(state.model, (slots.carry, slots.example, steps >= max_steps))

    config = run.optimizer
    changes, optimizer = weight_optimizer(config, run.updates).update(
        grads[0], state.optimizer, weights
    )
    weights = optax.apply_updates(weights, changes)
    used = jnp.zeros(run.model.identifiers, bool).at[slots.example.identifier].set(True)
    lr = jnp.asarray(config.table_lr * schedule(config, run.updates)(state.done))
    table = jax.tree.map(
        lambda w, g: sign_sgd_rows(w, g, used, lr, config.table_weight_decay), table, grads[1]
    )
    average = None
    if config.ema:
        average = optax.incremental_update(weights, state.average, 1 - config.ema)

    key = jax.random.fold_in(jax.random.key(run.seed), state.done)
    at_least = _minimum_steps(key, run.batch, max_steps, run.objective.exploration)
    may_halt = np.arange(run.batch) >= round(run.objective.never_halt * run.batch)
    halted = (steps >= max_steps) | (may_halt & state.model.halts(output) & (steps >= at_least))
    scores |= {"steps": steps, "halted": jnp.ones(run.batch)}
    log = {name: (v if "loss" in name else v * halted).mean() for name, v in scores.items()}
    model = _with(state.model, weights, table)
    slots = Slots(slots.example, carry, steps, halted)
    return TrainState(state.done + 1, model, optimizer, average, slots), log


def _gradients(run: Run, model: PuzzleModel, inputs: PyTree) -> tuple[PyTree, PyTree]:
    """On one device: the whole batch's gradients, and what `supervise` gives for these slots."""
    weights, table = nnx.state(model, nnx.Param, PuzzleTable)

    def loss(trained: PyTree, inputs: PyTree) -> tuple[Float[Array, ""], PyTree]:
        step = functools.partial(supervise, _with(model, *trained), objective=run.objective)
        results = jax.vmap(step)(*inputs)
        return results[2]["loss"].sum() / run.batch, results

    def accumulate(total: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        grads, results = jax.grad(loss, has_aux=True)((weights, table), inputs)
        return optax.tree.add(total, grads), results

    pieces = jax.tree.map(lambda x: x.reshape(-1, run.microbatch or len(x), *x.shape[1:]), inputs)
    grads, results = jax.lax.scan(accumulate, optax.tree.zeros_like((weights, table)), pieces)
    return jax.lax.psum(grads, "slot"), jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), results)


def _with(model: PuzzleModel, *weights: nnx.State) -> PuzzleModel:
    """Returns a copy of the model with these weights in place of its own."""
    return nnx.merge(nnx.graphdef(model), nnx.merge_state(nnx.state(model), *weights))


def _refill(slots: Slots, offered: Batch, initial: PyTree) -> Slots:
    fresh = Slots(offered, initial, jnp.zeros_like(slots.steps), slots.halted)
    return jax.tree.map(functools.partial(jax.vmap(jnp.where), slots.halted), fresh, slots)


def _max_steps(run: Run, done: Int[Array, ""]) -> Int[Array, ""]:
    most = run.objective.max_steps or run.model.steps
    grown = jnp.minimum((done + 1) / (run.objective.ramp + 1), 1.0)
    return jnp.ceil(most * grown).astype(jnp.int32)


def _minimum_steps(
    key: PRNGKeyArray, slots: int, most: Int[Array, ""], chance: float
) -> Int[Array, "slot"]:
    """Draws 0, or with the given chance a number from 2 to `most`."""
    explore_key, count_key = jax.random.split(key)
    explores = jax.random.bernoulli(explore_key, chance, (slots,))
    return explores * jax.random.randint(count_key, (slots,), jnp.minimum(2, most), most + 1)
