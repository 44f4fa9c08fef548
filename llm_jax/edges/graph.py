"""The names and the order of a decoder's edges.

The wiring takes them as a matrix of receivers by senders. The senders are the embedding, and then
each layer's heads and MLP. The receivers are each layer's queries, keys, values and MLP, and then
the logits.
"""

import functools

import numpy as np

from interventions.extend import EMBED, LOGITS, Graph, require_few_edges


@functools.lru_cache(maxsize=4)
def graph_of(layers: int, heads: int, parallel: bool, first: int = 0) -> Graph:
    """Returns the edges. In a parallel block, the MLP does not read the heads beside it.

    `first` is the number in the names of the first layer's parts.
    """
    require_few_edges(layers * (3 * heads + 1) * layers * (heads + 1) // 2)
    depth, receivers = {EMBED: 0}, dict[str, str]()
    for layer in range(layers):
        own, mlp = [f"a{first + layer}.h{head}" for head in range(heads)], f"m{first + layer}"
        depth |= dict.fromkeys(own, 2 * layer + 1) | {mlp: 2 * layer + 2 - parallel}
        receivers |= {f"{head}.{kind}": head for kind in "qkv" for head in own}
        receivers[mlp] = mlp
    senders = list(depth)
    depth[LOGITS], receivers[LOGITS] = 2 * layers + 1, LOGITS
    reads = np.greater.outer([depth[x] for x in receivers.values()], [depth[x] for x in senders])
    place = np.flatnonzero(reads)
    receiver, sender = np.divmod(place.astype(np.int32), len(senders))
    stage = np.minimum(np.arange(len(receivers)) // (3 * heads + 1), layers - 1)
    return Graph(senders, receivers, depth, sender, receiver, place, reads.size, stage)
