"""The grid of `scanlens patch` as a PyTorch script, which `command.py` times as a whole.

Usage: python torch_script.py MODEL PAIRS.jsonl [onednn]
It prints JSON: the grids, and the sweep's seconds.
"""

import json
import sys
import time
from pathlib import Path

import onednn
import torch_patching

if __name__ == "__main__":
    by_hand = torch_patching.ByHand(sys.argv[1])
    if sys.argv[3:] == ["onednn"]:
        onednn.use_in(by_hand.model)
    rows = map(json.loads, Path(sys.argv[2]).read_text(encoding="utf-8").splitlines())
    pairs = [[row[name] for name in ("clean", "corrupt", "answer", "foil")] for row in rows]
    start = time.perf_counter()
    grids = [by_hand(pair, "resid_pre").tolist() for pair in pairs]
    seconds = time.perf_counter() - start
    assert not {"jax", "llm_jax"} & sys.modules.keys()
    print(json.dumps({"grids": grids, "seconds": seconds}))
