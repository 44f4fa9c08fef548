"""Where activations came from, so that what is fitted to them is never used elsewhere."""

import dataclasses
import hashlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import pydantic_core

import interventions as iv
from analysis.published import models
from interventions.extend import Each, Identity, Settings, require_model

UNNAMED = "unnamed"
_SHARING = ("step", "position", "cell")
_TRANSFER = "Load that model or, to use it on this one all the same, call transferred_to(model)."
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


class Published(NamedTuple):
    """What another library's files say of the model that an autoencoder was trained on.

    Attributes:
        model: Its name, if they give one.
        assumed: The answer for each of `models.TRAITS` that decided how the files were read.
        bos: Whether its texts began with a BOS, if they say.
    """

    library: str
    model: str | None
    width: int
    assumed: tuple[tuple[str, bool], ...] = ()
    bos: bool | None = None


@dataclasses.dataclass(frozen=True)
class Origin:
    """A model's fingerprint and a place in it. Arrays from elsewhere can give any two names.

    Attributes:
        site: A site's name. All sites of a recurrent state go by the state's.
        where: The selections that make it another place, such as a layer or a head. Steps and
            positions share their weights, so they do not.
        former_model: The fingerprint that files saved by scanlens 0.1.0 have for the same model.
        published: For an autoencoder from elsewhere. It has no fingerprint until it is tied to a
            model, and is checked against a model's `facts` instead.
    """

    model: str = UNNAMED
    site: str = UNNAMED
    where: tuple[tuple[str, str], ...] = ()
    former_model: str | None = dataclasses.field(default=None, compare=False, repr=False)
    published: Published | None = dataclasses.field(default=None, repr=False)
    facts: models.Facts | None = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, model: iv.Model, site: str, where: Mapping[str, Any] | None = None) -> "Origin":
        """Returns the origin of a site's activations, under an edit's or a record's selectors."""
        require_model(model)
        if site not in model.sites:
            raise iv.InputError(f"There is no site {site!r}. {iv.suggest(site, model.sites)}")
        found, identity = model.sites[site], Identity.of(model)
        chosen = {axis: x for axis, x in (where or {}).items() if axis not in _SHARING}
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
            facts=models.facts_of(model, found.axes),
        )

    @property
    def selectors(self) -> dict[str, Any]:
        """`where` as an edit takes it, without any selection that its text does not spell out."""
        found: dict[str, Any] = {}
        for axis, text in self.where:
            if members := _members(text):
                found[axis] = int(text) if text.lstrip("-").isdigit() else sorted(members)
        return found

    @property
    def place(self) -> str:
        """The site and its selections, for a message."""
        return ", ".join([self.site, *(f"{axis} {value}" for axis, value in self.where)])

    def checked_for(
        self, model: iv.Model, where: Mapping[str, Any], site: str | None = None
    ) -> "Origin":
        """Returns this origin tied to a model, or refuses its autoencoder at that place."""
        require_model(model)
        if self.published:
            # Another model may not even have the site.
            self._require_model(models.facts_of(model), "This autoencoder")
        other = Origin.of(model, site or self.site, where)
        self.require(other, "This autoencoder")
        return dataclasses.replace(self, model=other.model)

    def require(self, other: "Origin", what: str) -> None:
        """Refuses to use `what`, which was made here, at another origin."""
        if self.published and other != self:
            self._require_model(other.facts, what)
        is_tied = not self.published or self.model != UNNAMED
        if is_tied and self.model not in (other.model, other.former_model):
            advice = _TRANSFER if self.published else "Fit one to this model."
            raise iv.InputError(
                f"{what} was made for another model ({self.model[:12]}, not {other.model[:12]}). "
                f"{advice}"
            )
        theirs = dict(other.where)
        if self.site != other.site or not all(
            _is_among(theirs.get(axis, "all"), ours) for axis, ours in self.where
        ):
            raise iv.InputError(
                f"{what} was made for {self.place}, not for {other.place}. Select what it was "
                "fitted to, or a part of that."
            )
        if self.published and other.facts:
            self._require_sizes(self.published, other.facts, what)

    def _require_model(self, facts: models.Facts | None, what: str) -> None:
        """Refuses a model that is not the one that a published autoencoder's files describe."""
        assert self.published
        name, family = self.published.model, models.family_named(self.published.model)
        if self.site == UNNAMED or "layer" not in dict(self.where):
            raise iv.InputError(
                f"{what}'s files do not say which site and layer it reads. Load it with site= and "
                "layer=."
            )
        if not facts:
            raise iv.InputError(
                f"{what} was made for another model: {name or 'a language model'}. Use it on that "
                "decoder, or give its own origin to an array of your own."
            )
        differs = name and facts.name and models.canonical(name) != models.canonical(facts.name)
        if differs or (family and family[0] != facts.family):
            raise iv.InputError(
                f"{what} was made for another model: {name}, not "
                f"{facts.name or f'one of the family {facts.family}'}. {_TRANSFER}"
            )
        for trait, assumed in self.published.assumed:
            if assumed != (trait in facts.traits):
                raise iv.InputError(
                    f"{what} was read as for a model {'with' if assumed else 'without'} "
                    f"{models.TRAITS[trait]}, unlike this one. Load it again with model=."
                )

    def _require_sizes(self, published: Published, facts: models.Facts, what: str) -> None:
        whole, last = facts.widths
        own, made_for = self.selectors, published.model or "another model"
        width = last if "head" in own else whole
        if published.width != width:
            raise iv.InputError(
                f"{what} was made for {made_for}, with a width of {published.width}. Here "
                f"{self.site} has {width}. Load the model that it was trained on."
            )
        for axis, size in {"layer": facts.layers, "head": whole // last}.items():
            if own.get(axis, 0) >= size:
                raise iv.InputError(
                    f"{what} was made for {axis} {own[axis]} of {made_for}, and this model has "
                    f"{size} {axis}s. Load the model that it was trained on."
                )


def _is_among(part: str, whole: str) -> bool:
    """Says whether one selection lies within another. Both are as `str` writes them."""
    ours, theirs = _members(whole), _members(part)
    return whole in (part, "all") or bool(ours and theirs and theirs <= ours)


def _members(text: str) -> set[int] | None:
    """Returns the indices of a selection, if its text tells them."""
    numbers = list(map(int, re.findall(r"(?<!\w)-?\d+", text)))
    if text.startswith("range("):
        return set(range(*numbers))
    if bounded := re.fullmatch(r"slice\((\d+|None), (\d+), None\)", text):
        return set(range(int(bounded[1].replace("None", "0")), int(bounded[2])))
    return set(numbers) if re.fullmatch(r"([\[\](){}\s,\d-]|np\.int\d+)+", text) else None


def _former_fields(config: Settings) -> dict[str, Any]:
    """Returns the fields that were hashed, and any later ones that are not at their default."""
    kinds = (f"{kind.__module__}.{kind.__name__}" for kind in type(config).__mro__)
    names = next((_FORMER_FIELDS[kind] for kind in kinds if kind in _FORMER_FIELDS), "").split()
    names += config.model_dump(exclude={"dtype"}, exclude_defaults=bool(names))
    values = {name: getattr(config, name) for name in names}
    return {name: _former_fields(x) if isinstance(x, Settings) else x for name, x in values.items()}
