"""What a study has computed so far, so that running it again goes on from there."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import analysis
import interventions as iv
from experiments import output, terminal
from interventions.store.folders import CHUNKS

Fitted = TypeVar("Fitted", analysis.Probes, analysis.Autoencoder)


@dataclasses.dataclass(frozen=True)
class Workshop:
    """The sweeps and fits in an output folder that the study has claimed, if it has one."""

    folder: Path | None = None

    @property
    def shelf(self) -> iv.Shelf | None:
        """For the `out` of any sweep."""
        return iv.Shelf(self.folder / CHUNKS) if self.folder else None

    def probes(self, name: str, *arguments: Any, seed: int) -> analysis.Probes:
        """Calls `fit_probes`, unless probes of this name are there intact."""
        return self._once(name, analysis.Probes, lambda: analysis.fit_probes(*arguments, seed=seed))

    def autoencoder(self, name: str, *arguments: Any, seed: int) -> analysis.Autoencoder:
        """Calls `fit_autoencoder`, unless one of this name is there intact."""
        fit = functools.partial(analysis.fit_autoencoder, *arguments, seed=seed)
        return self._once(name, analysis.Autoencoder, fit)

    def _once(self, name: str, kind: type[Fitted], fit: Callable[[], Fitted]) -> Fitted:
        path = self.folder and self.folder / CHUNKS / f"{name}.safetensors"
        with contextlib.suppress(iv.InputError):
            if path:
                return kind.load(path)
        with terminal.spinner(f"Fitting {name}"):
            found = fit()
        if path:
            path.parent.mkdir(exist_ok=True)
            with output.staged(path.parent) as scratch:
                found.save(scratch / path.name)
        return found
