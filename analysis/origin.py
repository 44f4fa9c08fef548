"""Where activations came from, so that what is fitted to them is never used elsewhere."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import interventions as iv
from interventions.settings import Settings
from interventions.trees import digest


@dataclasses.dataclass(frozen=True)
class Origin:
    """A model's fingerprint and a place in it. Arrays from elsewhere can give any two names.

    Attributes:
        site: A site's name. All sites of a recurrent state go by the state's.
        where: The selections that make it another place, such as a layer or a head. Steps and
            positions share their weights, so they do not.
    """

    model: str = "unnamed"
    site: str = "unnamed"
    where: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, model: iv.Model, site: str, where: Mapping[str, Any] | None = None) -> "Origin":
        """Returns the origin of a site's activations, under an edit's or a record's selectors."""
        if site not in model.sites:
            raise iv.InputError(f"There is no site {site!r}. {iv.suggest(site, model.sites)}")
        found, config = model.sites[site], getattr(model, "config", None)
        # The same weights make another model under other numbers of heads or cycles.
        wiring = config.model_dump_json(exclude={"dtype"}) if isinstance(config, Settings) else ""
        chosen = {axis: x for axis, x in (where or {}).items() if axis not in ("step", "position")}
        return cls(
            hashlib.sha256((digest(model) + wiring).encode()).hexdigest(),
            found.state.entry if found.state and "layer" not in found.loops[:1] else site,
            tuple(sorted((axis, str(x)) for axis, x in chosen.items() if x is not None)),
        )

    def require(self, other: "Origin", what: str) -> None:
        """Refuses to use `what`, which was made here, at another origin."""
        if self.model != other.model:
            raise iv.InputError(
                f"{what} was made for another model ({self.model[:12]}, not {other.model[:12]}). "
                "Fit one to this model."
            )
        if self.site != other.site or not set(self.where) <= set(other.where):
            raise iv.InputError(f"{what} was made for {self._place}, not for {other._place}.")

    @property
    def _place(self) -> str:
        return ", ".join([self.site, *(f"{axis} {value}" for axis, value in self.where)])
