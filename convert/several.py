"""`load_each`: several models, or the checkpoints of a training run, for one sweep."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from convert.checkpoints import PathLike, load, outline
from convert.sources import BASELINES, steps_in
from interventions import InputError
from interventions.extend import Deferred

Sources = PathLike | Sequence[PathLike] | Mapping[Any, PathLike]


def load_each(sources: Sources, **options: Any) -> dict[Any, Deferred]:
    """Returns models for `sweep` and its kin, which load them one at a time.

    Args:
        sources: A list of what `load` takes, labelled by their names; a dict of labels to such
            sources; or one training run, whose `step_<n>` checkpoints are labelled by their steps.
        **options: Those of `load`.
    """
    return {
        label: Deferred(*(functools.partial(read, source, **options) for read in (load, outline)))
        for label, source in labelled(sources).items()
    }


def labelled(sources: Sources) -> dict[Any, PathLike]:
    """Returns the source of each model that `load_each` is given, by its label."""
    if isinstance(sources, Mapping):
        return dict(sources)
    if isinstance(sources, str | os.PathLike):
        run = BASELINES.get(str(sources)) or Path(sources).expanduser()
        if not (steps := steps_in(run)):
            raise InputError(
                f"{sources} is not a training run: it holds no step_<n> checkpoints. For other "
                "models, give a list."
            )
        return {int(path.name.removeprefix("step_")): path for path in steps}
    names = list(map(str, sources))
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"The model {twice[0]} is listed twice.")
    return dict(zip(names, sources, strict=True))
