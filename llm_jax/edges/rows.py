"""Pairs of prompts laid end to end in rows, apart from the tokens that each pair shares.

No edge can change a token before the first at which a pair differs. Those are run once, for their
keys and values. Only the others, the live tokens, are run again.
"""

import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from interventions import InputError, Tap
from interventions.extend import round_up
from llm_jax.batch import Batch
from llm_jax.config import Config

# Every token of a row is compared with every other, so rows are short unless one pair needs more.
_LIVE_TOKENS, _SHARED_TOKENS = 64, 256
_ROUNDED_TO = 8
# A pair may fill a gap in any of the latest rows.
_OPEN_ROWS = 8
_MOST_LISTED = 10


class Tokens(NamedTuple):
    """Tokens of several prompts, as in a `Batch`, and the slot of each. That of padding is -1."""

    tokens: Int[Array, "*row position"]
    places: Int[Array, "*row position"]
    branches: Int[Array, "*row position"]
    slots: Int[Array, "*row position"]


class Row(NamedTuple):
    """Some pairs.

    Attributes:
        shared: The tokens before each pair's first difference.
        live: The rest of each clean prompt, with its answer and foil.
        corrupt: What the corrupt prompts have in their place.
        scored: For each slot, the live positions whose next token is scored.
    """

    shared: Tokens
    live: Tokens
    corrupt: Int[Array, "*row position"]
    scored: Int[Array, "*row slot scored"]


class View(NamedTuple):
    """Stands for a `Batch` in a decoder's step: some tokens, and all those that they may see."""

    queries: Tokens
    keys: Tokens

    @property
    def places(self) -> Int[Array, "position"]:
        """What RoPE counts in."""
        return self.queries.places

    def visible(
        self, tap: Tap, window: Int[Array, ""], both_ways: bool
    ) -> Bool[Array, "position key"]:
        """Says which keys each query sees, as `Batch.visible` does."""
        query, key = jax.tree.map(lambda x: x[:, None], self.queries), self.keys
        related = (key.slots == query.slots) & (
            (key.branches == 0) | (key.branches == query.branches)
        )
        back = query.places - key.places
        in_reach = (back >= 0) | (key.branches == 0) if both_ways else back >= 0
        return related & in_reach & ((window == 0) | (back < window))


class Rows:
    """The layout of some pairs. All is live with no corrupt prompts, or if they see both ways."""

    def __init__(self, config: Config, clean: Batch, corrupt: Batch | None) -> None:
        self._config, self._clean = config, clean
        lengths = clean.prompt_lengths
        self._extents, self._starts = clean.extents, np.zeros_like(lengths)
        self._corrupt = clean.tokens
        if corrupt is not None:
            require_same_lengths(lengths, corrupt.prompt_lengths)
            longest, self._corrupt = lengths.max(), clean.tokens.copy()
            in_prompt = np.arange(longest) < lengths[:, None]
            np.copyto(self._corrupt[:, :longest], corrupt.tokens[:, :longest], where=in_prompt)
            differs = self._corrupt != clean.tokens
            # The last token of a prompt is scored, so it is live even if nothing differs.
            self._starts = np.where(differs.any(1), differs.argmax(1), lengths - 1)
            self._starts *= not config.both_ways
        self.keys = [
            (ours[:length].tobytes(), theirs[:length].tobytes())
            for ours, theirs, length in zip(clean.tokens, self._corrupt, lengths, strict=True)
        ]
        sizes = np.stack([self._extents - self._starts, self._starts], 1)
        self.groups = _grouped(sizes)
        largest = np.max([sizes[group].sum(0) for group in self.groups], 0)
        self.tokens, self._shared = (round_up(int(size), _ROUNDED_TO) for size in largest)
        self._slots = max(map(len, self.groups))

    def row(self, number: int) -> Row:
        """Returns the arrays of one row."""
        clean, pairs = self._clean, self.groups[number]
        starts, extents = self._starts[pairs, None], self._extents[pairs, None]
        positions = np.arange(clean.tokens.shape[1])
        is_live = (positions >= starts) & (positions < extents)

        def laid_out(tokens: np.ndarray, chosen: np.ndarray, size: int) -> Tokens:
            slots, at = np.nonzero(chosen)
            columns = [x[pairs[slots], at] for x in (tokens, clean.places, clean.branches)]
            laid = np.array([[0], [0], [0], [-1]], np.int32).repeat(size, 1)
            laid[:, : len(slots)] = [*columns, slots]
            return Tokens(*laid)

        offsets = np.cumsum(extents - starts, 0) - extents
        scored = (np.asarray(clean.scored)[pairs] + offsets).astype(np.int32)
        return Row(
            laid_out(clean.tokens, positions < starts, self._shared),
            laid_out(clean.tokens, is_live, self.tokens),
            laid_out(self._corrupt, is_live, self.tokens).tokens,
            np.concatenate([scored, scored[:1].repeat(self._slots - len(pairs), 0)]),  # type: ignore[arg-type]
        )

    def row_bytes(self, points: int) -> int:
        """Returns about how much memory a row needs."""
        config, keys = self._config, self.tokens + self._shared
        queries = config.heads * config.head_width
        # Every sender's change and its gradient, and one layer's inputs.
        edges = (2 * config.layers * (config.heads + 1) + 9 * config.heads) * config.width
        saved = (
            (points + 6) * config.width + 10 * queries + 2 * config.neurons + config.heads * keys
        )
        shared = 2 * config.layers * queries + 3 * config.heads * self._shared
        logits = 4 * self._slots * self._clean.scored.shape[1] * config.vocab
        by_tokens = self.tokens * (edges + config.layers * saved) + self._shared * shared
        return 4 * (math.ceil(by_tokens * config.runs_of_layers().mean()) + logits)


def _grouped(sizes: Int[np.ndarray, "pair 2"]) -> list[Int[np.ndarray, "slot"]]:
    """Deals pairs out to rows, given their live and shared tokens."""
    most = np.maximum([_LIVE_TOKENS, _SHARED_TOKENS], sizes.max(0)).tolist()
    groups: list[list[int]] = []
    used: list[list[int]] = []
    for pair, (live, shared) in enumerate(sizes.tolist()):
        for row in range(max(len(groups) - _OPEN_ROWS, 0), len(groups)):
            if used[row][0] + live <= most[0] and used[row][1] + shared <= most[1]:
                groups[row].append(pair)
                used[row] = [used[row][0] + live, used[row][1] + shared]
                break
        else:
            groups.append([pair])
            used.append([live, shared])
    return list(map(np.array, groups))


def require_same_lengths(clean: Int[np.ndarray, "pair"], corrupt: Int[np.ndarray, "pair"]) -> None:
    """Refuses pairs whose prompts differ in length, given those lengths."""
    if not len(unequal := np.flatnonzero(clean != corrupt)):
        return
    listed = ", ".join(map(str, unequal[:_MOST_LISTED])) + ", ..." * (len(unequal) > _MOST_LISTED)
    raise InputError(
        f"In {len(unequal):,} of {len(clean):,} pairs ({listed}, counting from 0) the prompts "
        f"differ in length: the first has {clean[unequal[0]]} and {corrupt[unequal[0]]} tokens. A "
        "cut edge carries the corrupt run's value at the same position, so they must match. Reword "
        "them, or leave such pairs out with skip_unaligned (--skip-unaligned)."
    )
