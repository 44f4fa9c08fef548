"""Where activations came from, so that what is fitted to them is never used elsewhere."""

import dataclasses
import hashlib
import re
from collections.abc import Mapping
from typing import Any

import pydantic_core

import interventions as iv
from interventions.extend import Each, Identity, Settings, require_model

# Files saved by scanlens 0.1.0 name a model by a hash of all these fields, defaults included.
_FORMER_FIELDS = {
    "hrm_jax.config.Config": "arch vocab cells identifiers width heads expansion H_layers L_layers "
    "H_cycles L_cycles steps puzzle_width prefix positions mixer halting norm_eps rope_theta",
    "llm_jax.config.Config": "family vocab width neurons heads kv_heads head_width windows context "
    "score_scale score_cap logit_cap rope local_rope activation biases norm_eps tied",
    "llm_jax.config.Rope": "rope_type rope_theta factor original_max_position_embeddings "
    "low_freq_factor high_freq_factor beta_fast beta_slow truncate attention_factor mscale "
    "mscale_all_dim",
}


@dataclasses.dataclass(frozen=True)
class Origin:
    """A model's fingerprint and a place in it. Arrays from elsewhere can give any two names.

    Attributes:
        site: A site's name. All sites of a recurrent state go by the state's.
        where: The selections that make it another place, such as a layer or a head. Steps and
            positions share their weights, so they do not.
        former_model: The fingerprint that files saved by scanlens 0.1.0 have for the same model.
    """

    model: str = "unnamed"
    site: str = "unnamed"
    where: tuple[tuple[str, str], ...] = ()
    former_model: str | None = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, model: iv.Model, site: str, where: Mapping[str, Any] | None = None) -> "Origin":
        """Returns the origin of a site's activations, under an edit's or a record's selectors."""
        require_model(model)
        if site not in model.sites:
            raise iv.InputError(f"There is no site {site!r}. {iv.suggest(site, model.sites)}")
        found, identity = model.sites[site], Identity.of(model)
        chosen = {axis: x for axis, x in (where or {}).items() if axis not in ("step", "position")}
        chosen |= {a: list(x.values) for a, x in chosen.items() if isinstance(x, Each) and x.values}
        config = getattr(model, "config", None)
        wiring = (
            pydantic_core.to_json(_former_fields(config)) if isinstance(config, Settings) else b""
        )
        return cls(
            identity.hashed(),
            found.state.entry if found.state and "layer" not in found.loops[:1] else site,
            tuple(sorted((axis, str(x)) for axis, x in chosen.items() if x is not None)),
            hashlib.sha256(identity.weights.encode() + wiring).hexdigest(),
        )

    def require(self, other: "Origin", what: str) -> None:
        """Refuses to use `what`, which was made here, at another origin."""
        if self.model not in (other.model, other.former_model):
            raise iv.InputError(
                f"{what} was made for another model ({self.model[:12]}, not {other.model[:12]}). "
                "Fit one to this model."
            )
        theirs = dict(other.where)
        if self.site != other.site or not all(
            _is_among(theirs.get(axis, "all"), ours) for axis, ours in self.where
        ):
            raise iv.InputError(
                f"{what} was made for {self._place}, not for {other._place}. Select what it was "
                "fitted to, or a part of that."
            )

    @property
    def _place(self) -> str:
        return ", ".join([self.site, *(f"{axis} {value}" for axis, value in self.where)])


def _is_among(part: str, whole: str) -> bool:
    """Says whether one selection lies within another. Both are as `str` writes them."""

    def members(text: str) -> set[int] | None:
        numbers = list(map(int, re.findall(r"(?<!\w)-?\d+", text)))
        if text.startswith("range("):
            return set(range(*numbers))
        if bounded := re.fullmatch(r"slice\((\d+|None), (\d+), None\)", text):
            return set(range(int(bounded[1].replace("None", "0")), int(bounded[2])))
        return set(numbers) if re.fullmatch(r"([\[\](){}\s,\d-]|np\.int\d+)+", text) else None

    ours, theirs = members(whole), members(part)
    return whole in (part, "all") or bool(ours and theirs and theirs <= ours)


def _former_fields(config: Settings) -> dict[str, Any]:
    """Returns the fields that were hashed, and any later ones that are not at their default."""
    kinds = (f"{kind.__module__}.{kind.__name__}" for kind in type(config).__mro__)
    names = next((_FORMER_FIELDS[kind] for kind in kinds if kind in _FORMER_FIELDS), "").split()
    names += config.model_dump(exclude={"dtype"}, exclude_defaults=bool(names))
    values = {name: getattr(config, name) for name in names}
    return {name: _former_fields(x) if isinstance(x, Settings) else x for name, x in values.items()}
