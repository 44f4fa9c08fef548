"""What every puzzle model shares: the embedding before its core, and the two heads after it."""

import abc
import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from hrm_jax.config import MARKS, Config
from hrm_jax.layers import Hidden, linear, matrix, truncated_normal
from hrm_jax.sites import site_table
from interventions import InputError, Site, Tap
from interventions.extend import Sites, overview


class Example(Protocol):
    """What a reasoner reads: one puzzle, or a batch of them on a leading axis."""

    @property
    def tokens(self) -> Int[np.ndarray, "*example cell"]:
        """The puzzle."""

    @property
    def identifier(self) -> Int[np.ndarray, "*example"]:
        """Its row of the puzzle table."""


def log_stablemax(logits: Float[Array, "*batch token"]) -> Float[Array, "*batch token"]:
    """Returns log(s / sum(s)), where s(v) is 1 + v for v >= 0 and 1 / (1 - v) below."""
    # Written without 1 / (1 - v), whose pole at v = 1 would give NaN gradients through `where`.
    sign = jnp.where(logits >= 0, 1.0, -1.0)
    return jax.nn.log_softmax(sign * jnp.log1p(sign * logits))


class Output(NamedTuple):
    """The answer, and the halting head's (halt, continue) logits."""

    logits: Float[Array, "cell token"]
    q_logits: Float[Array, "2"]

    @property
    def log_probs(self) -> Float[Array, "cell token"]:
        """By stablemax, which upstream trains with, in float32."""
        return log_stablemax(self.logits.astype(jnp.float32))


class Fixed(nnx.Variable):
    """A weight that training never changes."""


class PuzzleTable(nnx.Variable):
    """The puzzle embeddings, which have their own optimiser and are not averaged."""


class PuzzleModel(nnx.Module):
    """Reads a grid of tokens and answers with one. Its carry's first state holds the answer."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        width = config.width
        self.embedding = nnx.Param(
            truncated_normal(rngs.params(), (config.vocab, width), width**-0.5)
        )
        if config.positions == "learned":
            self.position_table = nnx.Param(
                truncated_normal(rngs.params(), (config.length, width), width**-0.5)
            )
        if config.puzzle_width:
            rows = config.held_rows or config.identifiers
            self.puzzle_table = PuzzleTable(jnp.zeros((rows, config.puzzle_width)))
        if config.held_rows:
            # Which rows of the whole table those are, in order.
            self.row_numbers = Fixed(jnp.arange(config.held_rows))
        self.make_core(rngs)
        self.unembedding = matrix(rngs, width, config.vocab)
        self.q_weight = nnx.Param(jnp.zeros((width, 2)))
        self.q_bias = nnx.Param(jnp.full(2, -5.0, jnp.float32))

    @abc.abstractmethod
    def make_core(self, rngs: nnx.Rngs) -> None:
        """Adds the weights between the embedding and the heads."""

    @abc.abstractmethod
    def init(self, example: Example) -> Any:
        """Returns the carry that enters step 0."""

    @abc.abstractmethod
    def step(self, carry: Any, example: Example, step: Int[Array, ""], tap: Tap) -> Any:
        """Runs one segment: `H_cycles` cycles."""

    @abc.abstractmethod
    def update(self, carry: Any, x: Hidden, tap: Tap) -> Any:
        """Makes the update that sees the input."""

    def end_cycle(self, carry: Any, tap: Tap) -> Any:
        """Makes the update that follows `L_cycles` of the others, if there is one."""
        return carry

    def cycle(self, carry: Any, x: Hidden, tap: Tap) -> Any:
        """Updates `L_cycles` times, and ends the cycle."""
        carry = tap.scan(
            "l_cycle",
            lambda carry, _, tap: self.update(carry, x, tap),
            carry,
            length=self.config.L_cycles,
        )
        return self.end_cycle(carry, tap)

    def cycles(self, carry: Any, x: Hidden, tap: Tap) -> Any:
        """Runs the `H_cycles` cycles of a step."""
        return tap.scan(
            "cycle",
            lambda carry, _, tap: self.cycle(carry, x, tap),
            carry,
            length=self.config.H_cycles,
        )

    @property
    def num_steps(self) -> int:
        """How many steps (segments) a run takes by default."""
        return self.config.steps

    @property
    def sites(self) -> dict[str, Site]:
        """Every place that can be edited or recorded."""
        return Sites(site_table(self.config))

    def __repr__(self) -> str:
        config = self.config
        steps = f"{config.steps} steps of {config.H_cycles} x {config.L_cycles} cycles"
        sizes = f"width {config.width}, {config.heads} heads, {config.dtype}"
        return overview(self, f"{config.arch.upper()}: {steps}, {sizes}")

    __str__ = __repr__

    def untrained(self, seed: int) -> "PuzzleModel":
        """Returns the same architecture, with weights as they are when training starts."""
        twin = type(self)(self.config, nnx.Rngs(seed))
        if self.config.held_rows:
            twin.row_numbers[...] = self.row_numbers[...]
        return twin

    def embed(self, example: Example) -> Hidden:
        """Returns the input x: the puzzle's row of the table as a prefix, then its cells."""
        config = self.config
        x = self.embedding[...].astype(config.dtype)[example.tokens]
        if config.puzzle_width:
            place: Any = example.identifier
            if config.held_rows:
                place = (self.row_numbers[...] < place).sum()
            row = self.puzzle_table[...][place].astype(config.dtype)
            prefix = jnp.pad(row, (0, config.first_cell * config.width - len(row)))
            x = jnp.concatenate([prefix.reshape(-1, config.width), x])
        if config.positions == "learned":
            x = 0.707106781 * (x + self.position_table[...].astype(config.dtype))
        return math.sqrt(config.width) * x

    def everywhere(self, start: Fixed, example: Example) -> Hidden:
        """Returns a start vector at every position."""
        shape = (self.config.first_cell + len(example.tokens), self.config.width)
        return jnp.broadcast_to(start[...].astype(self.config.dtype), shape)

    def readout(self, carry: Any, example: Example, tap: Tap) -> Output:
        """Reads the answer from the first state's cells, and the halting head from position 0."""
        z = tap("readout", carry[0])
        logits = linear(z[self.config.first_cell :], self.unembedding)
        q_logits = linear(z[0], self.q_weight) + self.q_bias[...].astype(z.dtype)
        return Output(tap("logits", logits), tap("q_logits", q_logits.astype(jnp.float32)))

    def lens(self, x: Float[Array, "*place width"]) -> Float[Array, "*place token"]:
        """Returns the log-probabilities that the answer head gives a state from any place."""
        logits = linear(x.astype(self.config.dtype), self.unembedding)
        return log_stablemax(logits.astype(jnp.float32))

    def spell(self, token: int) -> str:
        """Returns a token as a board shows it: a digit, a colour or a maze's character."""
        marks = MARKS.get(self.config.task)
        return marks[token] if marks else f"<{token}>"

    def halts(self, output: Output) -> Bool[Array, "*example"]:
        """Says whether the halting head would stop here."""
        halt, go_on = output.q_logits[..., 0], output.q_logits[..., 1]
        return halt > (go_on if self.config.halting == "compare" else 0)

    def check(self, examples: Example) -> None:
        """Refuses examples that this model cannot read; JAX would clamp them silently."""
        config = self.config
        if not all(hasattr(examples, name) for name in ("tokens", "identifier")):
            raise InputError(
                f"This model runs on puzzles, not on {type(examples).__name__}. Get them from "
                "hrm_jax.sudoku.read or generate, or from hrm_jax.maze or hrm_jax.arc."
            )
        cells = examples.tokens.shape[-1]
        if config.cells not in (None, cells):
            raise InputError(f"This model takes {config.cells} cells; the examples have {cells}.")
        if (vocab := getattr(examples, "vocab", config.vocab)) != config.vocab:
            raise InputError(
                f"This model has {config.vocab} tokens and these puzzles use {vocab}, "
                "so it was trained on another task."
            )
        limits = {"token": (examples.tokens, config.vocab)}
        if config.puzzle_width:
            limits["puzzle identifier"] = (examples.identifier, config.identifiers)
        for name, (values, limit) in limits.items():
            if len(bad := np.argwhere((values < 0) | (values >= limit))):
                raise InputError(
                    f"Example {bad[0, 0]} has {name} {values[tuple(bad[0])]}; "
                    f"this model's run from 0 to {limit - 1}."
                )
        held = self.row_numbers[...] if config.held_rows else examples.identifier
        if len(absent := np.setdiff1d(examples.identifier, held)):
            raise InputError(
                f"Row {absent[0]} of the puzzle table was not loaded. Load the model with "
                "rows= for all the examples that it will run."
            )
