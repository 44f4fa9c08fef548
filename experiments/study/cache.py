"""What a study has computed so far, so that running it again goes on from there."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import xarray as xr

import analysis
import interventions as iv
from experiments.cli import terminal
from experiments.output import files
from interventions.extend import CHUNKS, FORMAT_VERSION, digest, sealed, write_whole

Fitted = TypeVar("Fitted", analysis.Probes, analysis.Autoencoder)


@dataclasses.dataclass(frozen=True)
class Cache:
    """The finished sweeps and fits in a study's output folder. With no folder, nothing is kept.

    `prefix` starts the names of fits and scores, so that another model's can lie beside them.
    """

    folder: Path | None = None
    prefix: str = ""

    @property
    def shelf(self) -> iv.Shelf | None:
        """The `out` that makes any sweep of the study resume."""
        return iv.Shelf(self.folder / CHUNKS) if self.folder else None

    def probes(self, name: str, *arguments: Any, seed: int) -> analysis.Probes:
        """Calls `fit_probes`, unless its result is there. `name` says what the activations are."""
        return self._fit_once(name, analysis.Probes, analysis.fit_probes, arguments, seed)

    def autoencoder(self, name: str, *arguments: Any, seed: int) -> analysis.Autoencoder:
        """Calls `fit_autoencoder`, unless its result is there."""
        return self._fit_once(name, analysis.Autoencoder, analysis.fit_autoencoder, arguments, seed)

    def scores(self, name: str, compute: Callable[[], xr.Dataset]) -> xr.Dataset:
        """Returns a small dataset that comes from activations, which are too large to keep."""
        if not self.folder:
            return compute()
        path = self.folder / CHUNKS / f"{self.prefix}{name.replace(' ', '-')}.safetensors"
        with contextlib.suppress(iv.InputError, FileNotFoundError):
            return xr.Dataset.from_dict(sealed.unseal(path, FORMAT_VERSION, "scores")[0])
        values = compute().to_dict()
        path.parent.mkdir(exist_ok=True)
        write_whole(path, sealed.seal(FORMAT_VERSION, values, {}))
        return xr.Dataset.from_dict(values)

    def _fit_once(
        self, name: str, kind: type[Fitted], fit: Callable[..., Fitted], arguments: Any, seed: int
    ) -> Fitted:
        # Labels and splits count by their values, and all else by its description.
        key = digest(jax.tree.map(lambda x: x if isinstance(x, np.ndarray) else repr(x), arguments))
        path = self.folder and self.folder / CHUNKS / f"{self.prefix}{name}-{key[:16]}.safetensors"
        with contextlib.suppress(iv.InputError):
            if path:
                return kind.load(path)
        with terminal.spinner(f"Fitting {name}"):
            found = fit(*arguments, seed=seed)
        if path:
            path.parent.mkdir(exist_ok=True)
            with files.staged(path.parent) as scratch:
                found.save(scratch / path.name)
        return found
