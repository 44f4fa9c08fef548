"""`looped`: the same weights, with layers that run more than once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from interventions import InputError
from interventions.extend import check_number
from llm_jax.config import MOST_LOOPS, Config
from llm_jax.looks.inputs import require_decoder
from llm_jax.model import Decoder


def looped(
    model: Decoder,
    layers: Sequence[int] | None = None,
    *,
    loops: int | None = None,
    step_size: float | None = None,
    exit_threshold: float | None = None,
) -> Decoder:
    """Returns a decoder that repeats some of its layers. It shares the model's weights.

    Its sites are the model's, inside the loop `loop`. A model that loops already keeps whatever is
    not given.

    Args:
        model: Any decoder.
        layers: The neighbouring layers to repeat, such as `range(4, 8)`. By default all.
        loops: How many times they run. By default twice.
        step_size: Each loop makes the state h + step_size * (layers(h) - h). By default 1.
        exit_threshold: For Ouro: the summed probability of exit at which a token is read.
    """
    require_decoder(model)
    config, kind = model.config, model.config.features.between_loops
    if kind != "stream" and (layers is not None or step_size is not None):
        raise InputError(f"{config.features.title} has a loop of its own. Give only its loops=.")
    if kind != "norm_and_gate" and exit_threshold is not None:
        raise InputError(f"{config.features.title} has no exit gate for exit_threshold.")
    check_number("loops", 1 if loops is None else loops, 1, MOST_LOOPS)
    given = {
        "loops": loops and int(loops),
        "step_size": step_size,
        "exit_threshold": exit_threshold,
    }
    looping: dict[str, Any] = config.looping.model_dump() if config.looping else {"loops": 2}
    looping |= {name: value for name, value in given.items() if value is not None}
    if layers is not None:
        looping |= _around(layers, config.layers)
    config = Config.checked(config.model_dump() | {"looping": looping}, "looped")
    weights = {name: weight.get_value() for name, weight in model.weights.items()}
    return type(model)(config, weights, model.vocabulary)


def _around(layers: Any, count: int) -> dict[str, int]:
    """Returns how many layers lie before and after some neighbouring ones."""
    own = np.atleast_1d(range(count)[layers] if isinstance(layers, slice) else layers)
    is_a_stretch = own.ndim == 1 and own.size and own.dtype.kind in "iu" and all(np.diff(own) == 1)
    if not is_a_stretch or own[0] < 0 or own[-1] >= count:
        raise InputError(
            f"The layers to repeat must be neighbours, in order, from 0 to {count - 1}, such as "
            f"range({count // 3}, {2 * count // 3 + 1}); not {layers!r}."
        )
    return {"before": int(own[0]), "after": count - 1 - int(own[-1])}
