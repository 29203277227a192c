"""Embeds a corpus on several worker processes, and gets the bits that one process gets.

    onepass quantize sentence-transformers/all-MiniLM-L6-v2 minilm-int8
    python examples/dask_embeddings.py minilm-int8 corpus.txt embeddings.npy

The corpus is UTF-8, with a text on each line. It needs `dask[distributed]` and
`sentence-transformers`.
"""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from distributed import Client, LocalCluster, get_worker
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer

SHARD = 256


def load(folder: str) -> SentenceTransformer:
    import onepass.torch  # noqa: F401 - each process needs it to read the folder

    return SentenceTransformer(folder, device="cpu")


def embed(texts: Sequence[str], folder: str, threads: int) -> NDArray[np.float32]:
    worker = vars(get_worker())
    if "model" not in worker:
        torch.set_num_threads(threads)
        worker["model"] = load(folder)
    return np.asarray(worker["model"].encode(list(texts)), np.float32)


def shards_of(texts: Sequence[str]) -> list[Sequence[str]]:
    return [texts[first : first + SHARD] for first in range(0, len(texts), SHARD)]


def embed_on_workers(texts: Sequence[str], folder: str, workers: int) -> NDArray[np.float32]:
    threads = max((os.cpu_count() or 1) // workers, 1)
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=workers, threads_per_worker=1, **addresses) as cluster,
        Client(cluster) as client,
    ):
        parts = client.map(embed, shards_of(texts), folder=folder, threads=threads)
        return np.concatenate(client.gather(parts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder that `onepass quantize` has written")
    parser.add_argument("corpus", type=Path)
    parser.add_argument("output", type=Path, help="a new .npy file")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--check", action="store_true", help="compare with one process")
    options = parser.parse_args()
    with options.corpus.open(encoding="utf-8-sig") as file:
        texts = [line.removesuffix("\n") for line in file]
    if not texts or options.workers < 1 or options.output.exists():
        parser.error("it needs a text, a worker, and an output that does not exist")
    embeddings = embed_on_workers(texts, options.model, options.workers)
    if options.check:
        # PyTorch's own pooling rounds by the padded length, so the shards are the same.
        model = load(options.model)
        alone = [model.encode(list(shard)) for shard in shards_of(texts)]
        if not np.array_equal(embeddings, np.concatenate(alone)):
            raise SystemExit("The workers' embeddings differ from those of one process.")
        print("The workers' embeddings have the bits of one process.")
    with options.output.open("xb") as output:
        np.save(output, embeddings)
    print(f"Wrote {len(embeddings)} embeddings.")


if __name__ == "__main__":
    main()
