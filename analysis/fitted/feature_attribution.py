"""Estimates every feature's effect at once, from one backward pass for each example."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr

import interventions as iv
from analysis.fitted import feature_ops
from interventions.extend import Progress, check_number, parameter_gradients, prepare


def attribute(
    autoencoder: Any,
    model: iv.Model,
    data: Any,
    site: str,
    *,
    donor: Any = None,
    objective: Callable[..., Any] | None = None,
    integrate: int = 0,
    steps: int | None = None,
    precision: str = "highest",
    lanes: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    progress: Progress | None = None,
    **where: Any,
) -> xr.Dataset:
    """Does the work of `Autoencoder.attribute`, at a place that has been checked."""
    if not callable(objective := objective or getattr(data, "objective", None)):
        raise iv.InputError(
            "There is nothing to explain. Pass objective=, or prompts with answers."
        )
    check_number("integrate", integrate, 0, 10_000)
    # JAX sorts a dict's keys, so the gates are the last array.
    closed = np.zeros(autoencoder.features + 1, np.float32)
    params = {"autoencoder": autoencoder, "gates": closed}
    if donor is None:
        edit = iv.apply(site, feature_ops.gated_removal, params, **where)
    else:
        edit = iv.patch(site, donor=donor, part=feature_ops.gated_part, params=params, **where)
    options: dict[str, Any] = {"precision": precision, "lanes": lanes, "steps": steps}
    job = prepare(model, data, edit, seed=0, devices=devices, gradients=True, **options)
    if job.grid.shape:
        raise iv.InputError("attribute takes one selection, without each. Call it for each one.")
    # The error stays as it is along the way, so that the features add up to their joint effect.
    opened = np.append(np.ones(autoencoder.features), 0)
    points = [closed, *(opened * (k + 0.5) / integrate for k in range(integrate))]
    unedited, effects = parameter_gradients(job, objective, points, progress)
    if not np.isfinite(effects).all():
        example = np.isfinite(effects).all(1).argmin()
        raise iv.InputError(f"The objective or its gradient is not finite in example {example}.")
    if not effects.any():
        raise iv.InputError(
            "Every attribution is exactly 0. Either nothing that is selected reaches the "
            "objective, or it has no gradient, as with an argmax or a count."
        )
    return xr.Dataset(
        {
            "attribution": (("example", "feature"), effects[:, :-1]),
            "error_attribution": ("example", effects[:, -1]),
            "baseline_objective": ("example", unedited),
        },
        {"example": np.arange(len(effects)), "feature": np.arange(autoencoder.features)},
        {"integrate": int(integrate)},
    )
