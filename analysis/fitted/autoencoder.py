"""A sparse autoencoder: its features, the edits that remove them, and its file."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

import interventions as iv
from analysis.activations.origin import Origin
from analysis.fitted import storage
from interventions.extend import Causal, Each, for_each

_ARRAYS = ("encoder", "encoder_bias", "decoder", "centre")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Autoencoder:
    """h = relu((x - centre) encoder + encoder_bias), and x is about h decoder + centre.

    The decoder's rows have length 1. With `k`, only the k largest of h are kept.
    """

    encoder: Float[Array, "width feature"]
    encoder_bias: Float[Array, "feature"]
    decoder: Float[Array, "feature width"]
    centre: Float[Array, "width"]
    k: int | None = dataclasses.field(metadata={"static": True})
    origin: Origin = dataclasses.field(metadata={"static": True})

    @property
    def features(self) -> int:
        """The size of the dictionary."""
        return len(self.decoder)

    def encode(self, x: Float[ArrayLike, "*batch width"]) -> Float[Array, "*batch feature"]:
        """Returns each feature's activation."""
        h = jax.nn.relu(
            (jnp.asarray(x, jnp.float32) - self.centre) @ self.encoder + self.encoder_bias
        )
        if self.k is None:
            return h
        _, largest = jax.lax.top_k(jax.lax.stop_gradient(h), self.k)
        return h * jnp.put_along_axis(jnp.zeros_like(h), largest, 1, -1, inplace=False)

    def decode(self, h: Float[Array, "*batch feature"]) -> Float[Array, "*batch width"]:
        """Returns the activation that some features stand for."""
        return h @ self.decoder + self.centre

    def remove(
        self,
        model: iv.Model,
        site: str,
        features: int | Iterable[int] | Each,
        *,
        keep_error: bool = True,
        **where: Any,
    ) -> iv.Edit:
        """Returns the edit that removes some features together; `each` sweeps over such sets.

        It gives x minus those features' part, so removing none changes nothing. Without
        `keep_error` it starts from the reconstruction in place of x, and so also removes all
        that the autoencoder misses. A prompt's first token, which a fit leaves out, stays as it is
        unless `position` selects it.
        """
        self.origin.require(Origin.of(model, site, where), "This autoencoder")
        if isinstance(model, Causal) and "position" in model.sites[site].axes:
            where = {"position": "after_first", **where}
        if isinstance(features, Each) and features.labels is None:
            chosen = features.values or range(self.features)
            singly = all(isinstance(entry, int | np.integer) for entry in chosen)
            # Single features label their conditions by their numbers.
            swept = {int(feature): feature for feature in chosen} if singly else chosen
            features = iv.each(swept, name=features.name)
        params = {"autoencoder": self, "features": for_each(features, self._mask)}
        edit = iv.apply(site, _without, params | {"keep_error": keep_error}, **where)
        return iv.compose(edit, name="remove" if keep_error else "reconstruct")

    def _mask(self, features: Any) -> Bool[np.ndarray, "feature"]:
        chosen = np.array(list(features) if np.iterable(features) else [features])
        whole = chosen.dtype.kind in "iu" and chosen.ndim == 1
        if chosen.size and not (whole and chosen.min() >= 0 and chosen.max() < self.features):
            raise iv.InputError(f"Features are numbered 0 to {self.features - 1}; got {features}.")
        return np.isin(np.arange(self.features), chosen)

    def __repr__(self) -> str:
        sparsity = f"top {self.k}" if self.k else "L1"
        return f"Autoencoder of {self.origin.site}: {self.features:,} features, {sparsity}"

    def save(self, path: storage.PathLike) -> None:
        """Writes a new safetensors file."""
        arrays = {name: np.asarray(getattr(self, name)) for name in _ARRAYS}
        storage.write(path, "autoencoder", storage.Stored(self.origin, {"k": self.k}, arrays))

    @classmethod
    def load(cls, path: storage.PathLike) -> "Autoencoder":
        """Reads what `save` wrote."""
        origin, about, arrays = storage.read(path, "autoencoder")
        return cls(**{n: jnp.asarray(arrays[n]) for n in _ARRAYS}, k=about["k"], origin=origin)


def _without(x: Float[Array, "*batch width"], params: Mapping[str, Any]) -> Array:
    """Returns x, or its reconstruction, without the features that a mask in `params` marks."""
    autoencoder = params["autoencoder"]
    h, keep_error = autoencoder.encode(x), params["keep_error"]
    # One product serves both: x - (dropped h) W, or centre + (kept h) W.
    change = (h * (~keep_error * 1.0 - params["features"])) @ autoencoder.decoder
    return jnp.where(keep_error, x.astype(jnp.float32), autoencoder.centre) + change
