"""What any library's settings say about an autoencoder, in one form."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

from analysis.fitted.preparation import Scaling
from analysis.published.hooks import Place
from interventions import InputError

Kind = Literal["standard", "jumprelu", "topk", "gated"]


@dataclasses.dataclass(frozen=True)
class Description:
    """How to read an autoencoder's tensors, and what it was trained on.

    Attributes:
        library: Whose format it is.
        weights: The file of tensors, beside the settings.
        hook: The hook or module that it reads. Without one, `place` has what its path tells.
        names: SAELens's name for each tensor that the file names otherwise.
        transposed: The file's tensors that are the transposes of SAELens's.
        sizes: Its width and its number of features, where the settings give them.
        grouped: Whether it keeps the largest feature of each of k groups.
        subtracts_bias: Whether the decoder's bias is taken from the input.
        by_decoder_norm: Whether features are multiplied by their decoder rows' lengths.
        factor: A constant that its input was multiplied by; None if there is one, but not here.
        centred: Whether TransformerLens centred the model's writing weights; None if it did so by
            default, and so only in a model with LayerNorm.
        folded_values: Whether TransformerLens moved the values' bias out of z.
        folded_norm: Whether it first added the norm's share to that bias.
    """

    library: str
    weights: str
    kind: Kind
    model: str | None = None
    hook: str | None = None
    place: Place = dataclasses.field(default_factory=Place)
    head: int | None = None
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    transposed: tuple[str, ...] = ()
    sizes: tuple[int | None, int | None] = (None, None)
    k: int | None = None
    grouped: bool = False
    subtracts_bias: bool = False
    by_decoder_norm: bool = False
    scaling: Scaling | None = None
    factor: float | None = 1.0
    centred: bool | None = False
    folded_values: bool = False
    folded_norm: bool = False
    bos: bool | None = None


def not_an_autoencoder(kind: str) -> InputError:
    """Returns the refusal of a dictionary that does not read and write one site."""
    return InputError(
        f"It is a {kind}, which does not reconstruct one site from itself. Only autoencoders "
        "load: choose one of the same release, such as that of the MLP's output."
    )
