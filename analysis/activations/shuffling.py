"""Shuffles vectors that arrive in blocks, in a buffer of one size however many there are."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Float

Vectors = Float[np.ndarray, "vector width"]
_BUFFER_BYTES, _FEWEST_BATCHES_HELD = 256 << 20, 16


def shuffled_batches(
    one_pass: Callable[[], Iterator[Vectors]],
    shape: tuple[int, int],
    size: int,
    count: int,
    rng: np.random.Generator,
) -> Iterator[Vectors]:
    """Yields `count` batches. Each vector of a pass is used once, and no more are asked for.

    The tokens of one window are alike, so a batch must not be a few whole windows.

    Args:
        one_pass: Yields all the vectors, in blocks.
        shape: How many vectors there are in a pass, and their width.
        size: Vectors in a batch, if there are so many.
        count: Batches to yield.
        rng: For the shuffle.
    """
    vectors, width = shape
    size = min(size, vectors)
    held = min(max(_BUFFER_BYTES // (4 * width * size), _FEWEST_BATCHES_HELD), count)
    passes = (one_pass() for _ in itertools.count())
    if vectors <= held * size:
        # They all fit, so the model need not run again.
        everything = next(_in_batches(next(passes), vectors, width))
        orders = (rng.permutation(vectors) for _ in itertools.count())
        blocks = (
            everything[order[n : n + size]] for order in orders for n in range(0, vectors, size)
        )
        yield from itertools.islice(_in_batches(blocks, size, width), count)
        return
    arriving = _in_batches(itertools.chain.from_iterable(passes), size, width)
    buffer = np.empty((held * size, width), np.float32)
    for part in np.split(buffer, held):
        part[:] = next(arriving)
    for _ in range(count - held):
        places = rng.choice(len(buffer), size, replace=False)
        yield buffer[places]
        buffer[places] = next(arriving)
    yield from (buffer[places] for places in np.split(rng.permutation(len(buffer)), held))


def _in_batches(blocks: Iterator[Vectors], size: int, width: int) -> Iterator[Vectors]:
    """Yields the same vectors in the same order, `size` at a time."""
    batch, filled = np.empty((size, width), np.float32), 0
    for block in blocks:
        while len(block):
            part, block = block[: size - filled], block[size - filled :]
            batch[filled : filled + len(part)] = part
            if (filled := filled + len(part)) == size:
                yield batch
                batch, filled = np.empty_like(batch), 0
