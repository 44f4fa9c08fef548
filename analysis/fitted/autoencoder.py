"""A sparse autoencoder, ours or a published one: the edits of its features, and its file."""

import dataclasses
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

import interventions as iv
from analysis.activations.origin import Origin
from analysis.fitted import feature_attribution, feature_ops, feature_sets, storage
from analysis.fitted.dictionary import Dictionary
from analysis.fitted.feature_sets import Features
from analysis.fitted.preparation import Preparation
from analysis.published import folders, loading
from analysis.published.hooks import Place
from interventions.extend import Causal, Each, PerExample, Record, finite_number, for_each

_ARRAYS = ("encoder", "encoder_bias", "decoder", "centre", "threshold", "decoder_bias")
Number = float | Each | PerExample


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Autoencoder(Dictionary):
    """A `Dictionary` of features, with their edits and their file.

    The edits take a model, a site and selectors; the site, layer and head default to the
    autoencoder's own. They leave a prompt's first token as it is, unless `position` selects it.
    """

    def place(
        self, model: iv.Model, site: str | None = None, **where: Any
    ) -> tuple[str, dict[str, Any]]:
        """Returns the site and the selectors that its edits would use, or refuses them."""
        site, where = self._place(model, site, where)
        if isinstance(model, Causal) and "position" in model.sites[site].axes:
            where = {"position": "after_first", **where}
        return site, where

    def remove(
        self,
        model: iv.Model,
        site: str | None = None,
        features: Features = None,
        *,
        keep_error: bool = True,
        **where: Any,
    ) -> iv.Edit:
        """Returns the edit that removes some features together; `each` sweeps over such sets.

        It gives x minus those features' part, so removing none changes nothing. Without
        `keep_error` it starts from the reconstruction in place of x, and so also removes all
        that the autoencoder misses.
        """
        site, where = self.place(model, site, **where)
        if self._fits_format_1:
            masks = feature_sets.as_masks(features, self.features)
            params = {"autoencoder": self, "features": masks, "keep_error": keep_error}
            edit = iv.apply(site, feature_ops.without, params, **where)
        else:
            op = feature_ops.removed if keep_error else feature_ops.reconstructed
            edit = iv.apply(site, op, self._params(features), **where)
        return iv.compose(edit, name="remove" if keep_error else "reconstruct")

    def splice(self, model: iv.Model, site: str | None = None, **where: Any) -> iv.Edit:
        """Returns the edit that puts the reconstruction in place of the activation."""
        return self.remove(model, site, [], keep_error=False, **where)

    def scale(
        self,
        model: iv.Model,
        site: str | None = None,
        features: Features = None,
        *,
        by: Number,
        **where: Any,
    ) -> iv.Edit:
        """Returns the edit that multiplies some features by a number. The error stays."""
        site, where = self.place(model, site, **where)
        params = self._params(features, by=by)
        return iv.compose(iv.apply(site, feature_ops.scaled, params, **where), name="scale")

    def set(
        self,
        model: iv.Model,
        site: str | None = None,
        features: Features = None,
        *,
        to: Number,
        **where: Any,
    ) -> iv.Edit:
        """Returns the edit that gives some features a value, active or not. The error stays."""
        site, where = self.place(model, site, **where)
        params = self._params(features, to=to)
        return iv.compose(iv.apply(site, feature_ops.clamped, params, **where), name="set")

    def steer(
        self,
        model: iv.Model,
        site: str | None = None,
        features: Features = None,
        *,
        strength: Number = 1.0,
        **where: Any,
    ) -> iv.Edit:
        """Returns the edit that adds `strength` times the sum of some features' directions."""
        site, where = self.place(model, site, **where)
        decoder, config = np.asarray(self.decoder), getattr(model, "config", None)
        shape = (-1, config.head_width) if config and self._joins_heads(model) else (self.width,)

        def summed(own: Any) -> np.ndarray:
            rows = decoder[np.unique(feature_sets.numbers(own, self.features))]
            return rows.sum(0).reshape(shape)

        directions = for_each(feature_sets.labelled(features, self.features), summed)
        if isinstance(directions, Each):
            directions = dataclasses.replace(directions, name=directions.name or "features")
        return iv.compose(iv.add(site, directions, strength=strength, **where), name="steer")

    def patch(
        self, model: iv.Model, site: str | None = None, features: Features = None, **options: Any
    ) -> iv.Edit:
        """Returns the edit that swaps some features' part for the part that they have in a donor.

        `options` are selectors, and the `donor`, `under` or `source_position` of `iv.patch`.
        """
        if "source_layer" in options:
            self._place(model, site, {"layer": options["source_layer"]})
        sources = (
            "donor",
            "under",
            "source_step",
            "source_layer",
            "source_loop",
            "source_position",
        )
        reading = {name: options.pop(name) for name in sources if name in options}
        site, where = self.place(model, site, **options)
        params = self._params(features)
        return iv.patch(site, part=feature_ops.part, params=params, **reading, **where)

    def attribute(
        self, model: iv.Model, data: Any, site: str | None = None, **options: Any
    ) -> xr.Dataset:
        """Estimates from gradients what removing each feature would do, or patching it.

        Args:
            model: As for `iv.attribute`.
            data: As for `iv.attribute`.
            site: By default its own.
            **options: Selectors; `donor` and `source_position`, to patch in place of removing; and
                the `objective`, `integrate`, `steps`, `precision`, `lanes`, `devices` and
                `progress` of `iv.attribute`. Integrating moves all the features together.

        Returns:
            `attribution`, by example and feature, summed over the selected positions;
            `error_attribution`, the same for what the autoencoder misses; and `baseline_objective`.
        """
        run = ("objective", "integrate", "steps", "precision", "lanes", "devices", "progress")
        names = (*run, "donor", "source_position")
        given = {name: options.pop(name) for name in names if name in options}
        site, where = self.place(model, site, **options)
        return feature_attribution.attribute(self, model, data, site, **given, **where)

    def record(
        self,
        model: iv.Model,
        site: str | None = None,
        features: int | Iterable[int] | None = None,
        *,
        name: str = "active",
        **where: Any,
    ) -> Record:
        """Returns the record of some features' activations, or of all, found on the device.

        Features are its last axis, in the order given. For labels, see `activations`.
        """
        site, selected = self._place(model, site, where)
        parts = {"width", "neuron", "channel"} | ({"head"} if self._joins_heads(model) else set())
        if taken := where.keys() & {"mean", "fn", *parts}:
            raise iv.InputError(
                f"{taken.pop()}= would act before the encoder, which reads whole activations. "
                "Reduce the result."
            )
        listed = None if features is None else feature_sets.numbers(features, self.features)
        reader = self
        if listed is not None and self.k is None:
            # The function's arrays become a part of the program, so it gets only what it needs.
            reader, listed = self._only(listed), None
        return iv.record(site, name=name, fn=lambda x: reader.encode_some(x, listed), **selected)

    def transferred_to(self, model: iv.Model) -> "Autoencoder":
        """Returns a published one for use on a model of another name, such as a fine-tuned one."""
        if not (published := self.origin.published):
            raise iv.InputError("Only a published autoencoder can be transferred. Fit one anew.")
        unnamed = published._replace(model=None)
        origin = Origin(site=self.site, where=self.origin.where, published=unnamed)
        return dataclasses.replace(self, origin=origin.checked_for(model, self.where))

    def __repr__(self) -> str:
        kind = "ReLU" if self.origin.published else "L1"
        kind = f"top {self.k}" if self.k else kind if self.threshold is None else "thresholded"
        if not (published := self.origin.published):
            return f"Autoencoder of {self.site}: {self.features:,} features, {kind}"
        notes = [f"{self.features:,} features", kind, *(self.preparation or Preparation()).steps]
        model = f" in {published.model}" if published.model else ""
        return f"{published.library} autoencoder of {self.origin.place}{model}: {', '.join(notes)}"

    def save(self, path: storage.PathLike) -> None:
        """Writes a new safetensors file."""
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        about: dict[str, Any] = {"k": self.k} | ({"grouped": True} if self.grouped else {})
        if preparation := self.preparation:
            about["preparation"] = {"centred": preparation.centred, "scaling": preparation.scaling}
            arrays["offset"] = preparation.offset
        arrays = {name: np.asarray(x) for name, x in arrays.items() if x is not None}
        version = 1 if self._fits_format_1 else 2
        storage.write(path, "autoencoder", storage.Stored(self.origin, about, arrays), version)

    @classmethod
    def load(
        cls,
        path: storage.PathLike,
        model: iv.Model | None = None,
        *,
        site: str | None = None,
        layer: int | None = None,
        centred: bool | None = None,
        factor: float | None = None,
    ) -> "Autoencoder":
        """Reads what `save` wrote, or an autoencoder of SAELens, Gemma Scope or sparsify.

        Args:
            path: A file of ours, a folder, or `ID[@REVISION]:FOLDER` on the Hugging Face hub.
            model: Check it against this model at once, and refuse every other from then on.
            site: What it reads, if its files do not say.
            layer: The same.
            centred: Whether it was trained on activations with each token's mean taken out, in
                place of what its files imply.
            factor: The constant that its input was scaled by, if its files only say there is one.
        """
        if folders.is_published(path):
            return cls(**loading.read(path, model, Place(site, layer), centred, factor))
        if not Path(path).expanduser().exists():
            raise iv.InputError(
                f"There is no file {path}. Give a file, a folder, or a repository on the hub and a "
                "folder in it, such as jbloom/GPT2-Small-SAEs-Reformatted:blocks.8.hook_resid_pre."
            )
        origin, about, stored = storage.read(path, "autoencoder")
        if any(option is not None for option in (site, layer, centred, factor)):
            raise iv.InputError(f"{path} says all that is needed. Give only its path and a model.")
        arrays: dict[str, Any] = {name: jnp.asarray(x) for name, x in stored.items()}
        if "preparation" in about:
            about["preparation"] = Preparation(arrays.pop("offset", None), **about["preparation"])
        loaded = cls(**arrays, **about, origin=origin)
        if model is None:
            return loaded
        return dataclasses.replace(loaded, origin=origin.checked_for(model, loaded.where))

    @property
    def _fits_format_1(self) -> bool:
        """Whether it is of the kind that `fit_autoencoder` makes, which 0.1.0 could store."""
        later = (self.origin.published, self.threshold, self.decoder_bias, self.preparation)
        return all(field is None for field in later) and not self.grouped

    def _joins_heads(self, model: Any) -> bool:
        return self._site_has_heads and self.width != model.config.head_width

    def _place(
        self, model: iv.Model, site: str | None, where: dict[str, Any]
    ) -> tuple[str, dict[str, Any]]:
        if not isinstance(site, str | None):
            raise iv.InputError(
                f"A site's name comes after the model, not {site!r}. To use the autoencoder's own "
                "site, write features=."
            )
        where = where | {axis: x for axis, x in self.where.items() if axis not in where}
        self.origin.checked_for(model, where, site)
        return site or self.site, where

    def _params(self, features: Features, **numbers: Number) -> dict[str, Any]:
        params = {"autoencoder": self, "features": feature_sets.as_lists(features, self.features)}
        for name, given in numbers.items():
            params[name] = for_each(given, functools.partial(finite_number, name))
        return params
