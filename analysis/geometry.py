"""Principal components, trajectories, and random directions to compare others with."""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

Rows = Float[np.ndarray, "rank width"]
Moment = Float[np.ndarray, "width width"]


class Components(NamedTuple):
    """Orthonormal directions, largest first, and the share of the variance along each."""

    directions: Rows
    shares: Float[np.ndarray, "rank"]


def components(covariance: Moment) -> Components:
    """Returns a covariance's principal components. With no variance, every share is 0."""
    variances, columns = np.linalg.eigh(np.asarray(covariance, float))
    variances, rows = np.maximum(variances[::-1], 0), columns.T[::-1]
    # The sign of an eigenvector is arbitrary, and would flip a figure from run to run.
    signs = np.sign(np.take_along_axis(rows, np.abs(rows).argmax(1)[:, None], 1))
    return Components(signs * rows, variances / (variances.sum() or 1))


def pca(points: Float[np.ndarray, "*point width"]) -> Components:
    """Returns the principal components of some points about their mean."""
    return components(np.cov(points.reshape(-1, points.shape[-1]).T, bias=True))


def unit(vectors: Float[np.ndarray, "*vector width"]) -> Float[np.ndarray, "*vector width"]:
    """Scales vectors to length 1. A zero vector stays zero."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(lengths, lengths, 1)


def cosines(vectors: Rows) -> Float[np.ndarray, "rank rank"]:
    """Returns the cosine of every pair."""
    return unit(vectors) @ unit(vectors).T


def movement(paths: Float[np.ndarray, "*path step width"]) -> dict[str, np.ndarray]:
    """Returns each step's `norm`, and from step 1 its `update` size and `cosine` with the last."""
    paths = np.asarray(paths, float)
    return {
        "cosine": (unit(paths[..., 1:, :]) * unit(paths[..., :-1, :])).sum(-1),
        "update": np.linalg.norm(np.diff(paths, axis=-2), axis=-1),
        "norm": np.linalg.norm(paths, axis=-1),
    }


def removed(basis: Rows, moment: Moment) -> float:
    """Returns the share of a second moment that projecting out independent rows takes away."""
    rows = np.linalg.qr(np.atleast_2d(basis).T)[0].T
    return float(np.trace(rows @ moment @ rows.T) / np.trace(moment))


def random_directions(rank: int, width: int, rng: np.random.Generator) -> Rows:
    """Draws orthonormal rows whose span is uniformly distributed."""
    return np.linalg.qr(rng.normal(size=(width, rank)))[0].T


def matched_directions(basis: Rows, moment: Moment, rng: np.random.Generator) -> Rows:
    """Draws as many orthonormal rows as `basis` has, which remove as much of `moment`.

    Normal draws are tilted by a power of the moment, and the power is solved for. Only the very
    largest and smallest components have no other match; they get the nearest that there is.
    """
    basis = np.atleast_2d(basis)
    axes, shares = components(moment)
    draws, wanted = rng.normal(size=basis.shape), removed(basis, moment)
    scale = np.maximum(shares / shares[0], 1e-6)

    def tilted(power: float) -> Rows:
        return np.linalg.qr((draws * scale**power).T)[0].T @ axes

    def excess(power: float) -> float:
        return removed(tilted(power), moment) - wanted

    if excess(-8) * excess(8) > 0:
        return tilted(min(-8, 8, key=lambda power: abs(excess(power))))
    return tilted(scipy.optimize.brentq(excess, -8, 8))
