"""Measures the peak memory of training an autoencoder on streamed text, at two sizes. For Linux."""

import concurrent.futures
import math
import multiprocessing
import time
from pathlib import Path
from typing import Literal

import tyro
from loading import peak

import analysis
import convert
import llm_jax

_BATCH, _TESTED_DOCUMENTS = 1024, 200


def measure(
    path: Path, tokens: int, source: str, documents: str, site: str, layer: int, features: int
) -> str:
    """Trains on each of the file's first tokens once, and returns a row."""
    start = time.process_time()
    model = convert.load(source)
    loaded = peak()
    corpus = llm_jax.read_corpus(model, path, documents=documents, bos=True, max_tokens=tokens)
    if corpus.offsets[-1] < tokens:
        raise SystemExit(f"{path} has {corpus.offsets[-1]:,} tokens, and {tokens:,} are needed.")
    text = analysis.stream(model, corpus, site, layer=layer)
    recipe = analysis.AutoencoderRecipe(
        features=features, k=16, batch=_BATCH, updates=math.ceil(tokens / _BATCH)
    )
    autoencoder = analysis.fit_autoencoder(text, recipe)
    some = analysis.held_out(len(corpus), share=_TESTED_DOCUMENTS / len(corpus))
    explained = analysis.features.reconstruction(autoencoder, text, some).variance_explained
    sizes = f"{tokens:,} | {len(corpus):,} | {4 * tokens * text.width / 1e9:.1f}"
    memory = f"{loaded / 1e9:.2f} | {peak() / 1e9:.2f}"
    return f"{sizes} | {memory} | {time.process_time() - start:.0f} | {explained.mean():.2f}"


def main(
    path: tyro.conf.Positional[Path],
    tokens: tuple[int, ...] = (200_000, 2_000_000),
    model: str = "openai-community/gpt2",
    documents: Literal["line", "paragraph", "file"] = "paragraph",
    site: str = "resid_post",
    layer: int = 0,
    features: int = 1024,
) -> None:
    """Runs each size in a new process. Variance explained is over 200 of the training documents."""
    print(
        "| Tokens | Documents | Their activations, GB | Peak once loaded, GB | Peak in all, GB "
        "| CPU seconds | Variance explained |\n" + "|---" * 7 + "|"
    )
    for count in tokens:
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as pool:
            row = pool.submit(measure, path, count, model, documents, site, layer, features)
            print(f"| {row.result()} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
