"""The arithmetic of a sparse autoencoder: from activations to features, and back."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, ArrayLike, Float, Int

import interventions as iv
from analysis.activations.origin import Origin
from analysis.fitted import feature_sets
from analysis.fitted.preparation import Preparation

_SITES_WITH_HEADS = ("q", "k", "v", "z")
_TOKENS_AT_ONCE = 512
Rows = TypeVar("Rows", Array, np.ndarray)


@dataclasses.dataclass(frozen=True, eq=False)
class Dictionary:
    """h = relu((x - centre) encoder + encoder_bias), and x is about h decoder + centre.

    Every method takes a site's raw activations.

    Attributes:
        decoder: Its rows have length 1 in one that was fitted here.
        k: Keep only the k largest of h.
        threshold: Keep only those of h that exceed it (JumpReLU, and gated autoencoders).
        decoder_bias: Added in decoding, in place of `centre`.
        preparation: What is done to x first, and undone last.
        grouped: Keep the largest in each of k runs of features, and not the k largest of all.
    """

    encoder: Float[Array, "width feature"]
    encoder_bias: Float[Array, "feature"]
    decoder: Float[Array, "feature width"]
    centre: Float[Array, "width"]
    k: int | None = dataclasses.field(metadata={"static": True})
    origin: Origin = dataclasses.field(metadata={"static": True})
    threshold: Float[Array, "feature"] | None = None
    decoder_bias: Float[Array, "width"] | None = None
    preparation: Preparation | None = None
    grouped: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def features(self) -> int:
        """The size of the dictionary."""
        return len(self.decoder)

    @property
    def width(self) -> int:
        """The size of the activations that it reads."""
        return len(self.centre)

    @property
    def site(self) -> str:
        """The site that it reads."""
        return self.origin.site

    @property
    def where(self) -> dict[str, Any]:
        """The selectors of its place at that site, such as its layer."""
        return self.origin.selectors

    @property
    def bos(self) -> bool | None:
        """Whether it was trained on text that starts with a BOS; None if no file says."""
        return self.origin.published.bos if self.origin.published else None

    def encode(
        self, x: Float[ArrayLike, "*batch width"], features: int | Iterable[int] | None = None
    ) -> Float[Array, "*batch feature"]:
        """Returns each feature's activation, or those of some `features` alone."""
        listed = None if features is None else feature_sets.numbers(features, self.features)
        return self.encode_some(x, listed)

    def encode_some(
        self, x: Float[ArrayLike, "*batch width"], features: Int[ArrayLike, "listed"] | None
    ) -> Float[Array, "*batch listed"]:
        """Is `encode` for features that may be traced, and so are not checked."""
        x = self.as_rows(jnp.asarray(x, jnp.float32))
        x = self.preparation(x).values if self.preparation else x

        def own(per_feature: Array) -> Array:
            # Without a k, a feature does not depend on the others, so those are never computed.
            return per_feature if features is None or self.k else per_feature[..., features]

        h = jax.nn.relu((x - self.centre) @ own(self.encoder) + own(self.encoder_bias))
        if self.threshold is not None:
            h = jnp.where(h <= own(self.threshold), 0, h)
        if self.k is None:
            return h
        if self.grouped:
            groups = h.reshape(*h.shape[:-1], self.k, -1)
            h = _largest(groups, 1).reshape(h.shape)
        else:
            h = _largest(h, self.k)
        return h if features is None else h[..., features]

    def decode(
        self, h: Float[Array, "*batch feature"], x: Float[ArrayLike, "*batch width"] | None = None
    ) -> Float[Array, "*batch width"]:
        """Returns the activation that some features stand for.

        One that takes out each token's mean or length needs `x`, which h came from, to restore it.
        """
        y = h @ self.decoder + (self.centre if self.decoder_bias is None else self.decoder_bias)
        if x is None:
            if self.preparation:
                raise iv.InputError(
                    "This autoencoder normalises each token, and decoding undoes that. Write "
                    "decode(h, x) with the activations that h came from, or reconstruct(x)."
                )
            return y
        x = jnp.asarray(x, jnp.float32)
        rows = self.as_rows(x)
        if self.preparation:
            _, gain, shift = self.preparation(rows)
            y = y * gain + shift
        return y if rows.ndim == x.ndim else y.reshape(*y.shape[:-1], *x.shape[-2:])

    def reconstruct(self, x: Float[ArrayLike, "*batch width"]) -> Float[Array, "*batch width"]:
        """Returns x as the autoencoder rebuilds it from its features."""
        return self.decode(self.encode(x), x)

    def direction(self, features: int | Iterable[int]) -> Float[np.ndarray, "*feature width"]:
        """Returns what one unit of a feature adds to the reconstruction, before any scaling."""
        rows = np.asarray(self.decoder[feature_sets.numbers(features, self.features)])
        return rows if np.iterable(features) else rows[0]

    def as_rows(self, x: Rows) -> Rows:
        """Returns activations as it reads them: with their heads joined, if it takes them so."""
        if x.shape[-1:] == (self.width,):
            return x
        if self._site_has_heads and x.ndim > 1 and x.shape[-2] * x.shape[-1] == self.width:
            return x.reshape(*x.shape[:-2], self.width)
        raise iv.InputError(
            f"This autoencoder reads {self.width} values of {self.site}, and these activations "
            f"have shape {x.shape}."
        )

    def as_change(self, y: Float[Array, "*batch width"], x: Float[Array, "*axes"]) -> Array:
        """Returns a sum of decoder rows in the scale and the shape of the activation x."""
        if self.preparation:
            y = y * self.preparation(self.as_rows(x.astype(jnp.float32))).gain
        return y.reshape(x.shape)

    def activations(
        self, recorded: xr.DataArray, features: int | Iterable[int] | None = None
    ) -> xr.DataArray:
        """Encodes a plain record of its site. It keeps the labels, and NaN for padding."""
        listed = np.arange(self.features) if features is None else features
        listed = feature_sets.numbers(listed, self.features)
        rows = self.as_rows(recorded.values)
        if rows.ndim < recorded.ndim and not str(recorded.dims[-2]).endswith("head"):
            raise iv.InputError("This autoencoder reads all the heads together. Record them all.")
        own = np.ravel(self.where.get("layer", []))
        if own.size and not np.isin(layers := recorded.coords.get("at_layer", own), own).all():
            raise iv.InputError(
                f"This autoencoder was made for {self.origin.place}, not for the layers "
                f"{np.ravel(layers).tolist()}. Select its own."
            )
        dims, tokens = recorded.dims[: rows.ndim - 1], rows.reshape(-1, self.width)
        found = np.full((len(tokens), len(listed)), np.nan, np.float32)
        real = np.flatnonzero(~np.isnan(tokens).any(1))
        with jax.default_matmul_precision("highest"):
            for first in range(0, len(real), _TOKENS_AT_ONCE):
                block = real[first : first + _TOKENS_AT_ONCE]
                found[block] = self.encode(tokens[block], None if features is None else listed)
        coords = {name: x for name, x in recorded.coords.items() if {*x.dims} <= {*dims}}
        values = found.reshape(*rows.shape[:-1], len(listed))
        return xr.DataArray(values, coords | {"feature": listed}, (*dims, "feature"), "active")

    @property
    def _site_has_heads(self) -> bool:
        return self.site.rpartition(".")[2] in _SITES_WITH_HEADS

    def _only(self, features: Int[np.ndarray, "listed"]) -> Self:
        """Returns the dictionary of these features alone."""
        return dataclasses.replace(
            self,
            encoder=self.encoder[:, features],
            encoder_bias=self.encoder_bias[features],
            decoder=self.decoder[features],
            threshold=None if self.threshold is None else self.threshold[features],
        )


def _largest(h: Float[Array, "*batch feature"], k: int) -> Float[Array, "*batch feature"]:
    """Returns h with zeros in place of all but the k largest."""
    _, largest = jax.lax.top_k(jax.lax.stop_gradient(h), k)
    return h * jnp.put_along_axis(jnp.zeros_like(h), largest, 1, -1, inplace=False)
