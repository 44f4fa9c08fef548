"""The edit of path patching that lets several heads' inputs, and nothing else, get a change."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import interventions as iv
from llm_jax.config import Config

_NAME = re.compile(r"a(\d{1,6})\.h(\d{1,6})\.([qkv])")


class HeadInput(NamedTuple):
    """The query, key or value of one query head."""

    layer: int
    head: int
    kind: str

    def __str__(self) -> str:
        return f"a{self.layer}.h{self.head}.{self.kind}"


def is_named(receiver: object) -> bool:
    """Says whether receivers are given by name, as one or as a list."""
    return isinstance(receiver, list | tuple) or "." in str(receiver)


def parsed(names: str | Sequence[str], config: Config) -> list[HeadInput]:
    """Reads names such as "a9.h9.q", and returns each receiver once, in order."""
    found = set()
    for name in [names] if isinstance(names, str) else names:
        if not (match := _NAME.fullmatch(str(name).strip().lower())):
            raise iv.InputError(
                f"A receiver is a head's query, key or value, like 'a9.h9.q'; not {name!r}."
            )
        receiver = HeadInput(int(match[1]), int(match[2]), match[3])
        if not (0 < receiver.layer < config.layers and receiver.head < config.heads):
            raise iv.InputError(
                f"There is no receiver {name}. Heads send to layers 1 to {config.layers - 1}, "
                f"which have heads 0 to {config.heads - 1}."
            )
        found.add(receiver)
    if not found:
        raise iv.InputError("There are no receivers.")
    return sorted(found)


def receiving(receivers: Sequence[HeadInput], sent: iv.Edit, config: Config) -> iv.Edit:
    """Gives the receivers what they have in the run under `sent`. All else responds freely."""
    kinds: dict[tuple[int, int], str] = defaultdict(str)
    for layer, head, kind in receivers:
        kinds[layer, head] += kind
    alike: dict[tuple[int, str], list[int]] = defaultdict(list)
    for (layer, head), own in kinds.items():
        alike[layer, own].append(head)
    if config.kv_heads == config.heads or all(own == "q" for own in kinds.values()):
        return iv.compose(
            *(_at_heads(receivers, kind, sent) for kind in sorted({x.kind for x in receivers}))
        )
    # A key or a value is shared with other heads, which must not see it change. So the receivers'
    # outputs come from a run in which it does, and which has the earlier layers' changes too.
    edits: list[tuple[int, iv.Edit]] = []
    for (layer, own), heads in alike.items():
        earlier = [edit for before, edit in edits if before < layer]
        run = iv.compose(*earlier, *(iv.patch(kind, under=sent, layer=layer) for kind in own))
        edits.append((layer, iv.patch("z", under=run, layer=layer, head=heads)))
    return iv.compose(*(edit for _, edit in edits))


def _at_heads(receivers: Sequence[HeadInput], kind: str, sent: iv.Edit) -> iv.Edit:
    heads = [(x.layer, x.head) for x in receivers if x.kind == kind]
    axes = ["layer", "head" if kind == "q" else "kv_head"]
    return iv.patch(kind, under=sent, among=iv.places(axes, heads))
