"""A fitted edit: its arrays, its scores beside its controls', and its file."""

import dataclasses
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

import interventions as iv
from analysis.activations.origin import Origin
from analysis.effects import measures
from analysis.fitted import storage
from analysis.learned.kinds import Learnable, Params
from interventions.extend import Identity

_KIND = "a learned edit"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LearnedEdit:
    """What `fit_edit` returns.

    Attributes:
        params: The edit's arrays, by name.
        scores: `objective`, and any `success`, by `run` and `example`. The coordinate `held_out`
            marks the examples that no fit saw. `loss` is the fit's, at each update.
        model: The hash of the model that it was fitted to.
        skipped: For each control that could not be run, why.
    """

    params: Params
    scores: xr.Dataset
    model: str
    skipped: dict[str, str]

    def edit(self, model: Any, learnable: Learnable) -> iv.Edit:
        """Returns the edit. A `learnable` with other donors or positions applies it to new data."""
        if Identity.of(model).hashed() != self.model:
            raise iv.InputError(
                "This edit was fitted to another model: its weights or settings differ. To apply "
                "its arrays all the same, use learnable.edit(fitted.params)."
            )
        return learnable.edit(self.params)

    def summary(self) -> pd.DataFrame:
        """Returns each run's mean scores on the held-out examples, with 95% intervals.

        `on_training` is the same mean on the examples that the edit was fitted to.
        """
        held_out, parts = self.scores.held_out.values, []
        for metric in ("success", "objective"):
            if metric in self.scores:
                found = measures.level(self.scores.isel(example=held_out), metric).estimates()
                found["on_training"] = self.scores[metric].isel(example=~held_out).mean("example")
                table = found.assign_coords(run=self.scores.run).to_dataframe().reset_index()
                parts.append(table.assign(metric=metric))
        columns = ["run", "metric", "examples", "mean", "low", "high", "on_training", "reason"]
        return pd.concat(parts, ignore_index=True)[columns]

    def save(self, path: storage.PathLike) -> None:
        """Writes a new file."""
        about = {"scores": self.scores.to_dict(), "skipped": self.skipped}
        arrays = {name: np.asarray(x) for name, x in self.params.items()}
        about["shapes"] = {name: x.shape for name, x in arrays.items()}
        storage.write(path, _KIND, storage.Stored(Origin(self.model, "", ()), about, arrays))

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        """Reads what `save` wrote."""
        origin, about, arrays = storage.read(path, _KIND)
        params = {name: x.reshape(about["shapes"][name]) for name, x in arrays.items()}
        return cls(params, xr.Dataset.from_dict(about["scores"]), origin.model, about["skipped"])

    def __repr__(self) -> str:
        table = self.summary().drop(columns="reason").to_string(index=False, float_format="%.3f")
        return "\n".join([table, *(f"No {name}: {why}" for name, why in self.skipped.items())])
