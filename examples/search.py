"""Finds each word's nearest neighbours among MiniLM's embeddings, and clusters them, beside faiss.

Prints each search's time and its recall against float64, and fails if one of numgemm's is too low.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import faiss
import numpy as np
from embed import DEPTH, MODEL, embed, measure, read_layer, real_tensors, tokenize
from huggingface_hub import hf_hub_download
from parts.encoder import MODES, PackedEncoder
from scipy.sparse import csr_array

import numgemm as ng

WORDS, QUERIES, NEIGHBOURS = 10_000, 1000, 10
CLUSTERS, ROUNDS = 256, 10
LEAST_RECALL = {"numgemm float32": 0.999, "numgemm int8": 0.97}


def embedded_words() -> tuple[np.ndarray, np.ndarray]:
    """The commonest words of the model's own vocabulary, and a unit vector for each."""
    vocabulary = json.loads(Path(hf_hub_download(MODEL, "tokenizer.json")).read_bytes())["model"]["vocab"]
    words = [word for word in vocabulary if word.isascii() and word.isalpha() and len(word) > 3][:WORDS]
    tensors = real_tensors()
    encoder = PackedEncoder([read_layer(tensors, index) for index in range(DEPTH)], MODES["float32"])
    batches = (tokenize(words[start : start + 1000], length=8) for start in range(0, WORDS, 1000))
    run = partial(ng.fuse(embed), tensors, encoder)
    return np.array(words), np.concatenate([run(*batch) for batch in batches])


def distance_bias(points: np.ndarray) -> np.ndarray:
    """The bias that ranks by distance: the x nearest to q has the largest q.x - |x|^2 / 2.

    Far from the origin those two terms cancel, so the points and the queries must be centred first.
    """
    return -0.5 * (points * points).sum(axis=1)


def searches(queries: np.ndarray, table: np.ndarray, is_euclidean: bool) -> dict[str, Callable]:
    """Each gives scores and rows. As with faiss, the index is built beforehand."""
    bias = None
    if is_euclidean:
        centre = table.mean(axis=0)
        queries, table = queries - centre, table - centre
        bias = distance_bias(table)
    flat = (faiss.IndexFlatL2 if is_euclidean else faiss.IndexFlatIP)(table.shape[1])
    flat.add(table)
    narrow = ng.pack(ng.quantize(table.T, "int8", per="column"))
    return {
        "faiss float32": partial(flat.search, queries, NEIGHBOURS),
        "numgemm float32": partial(ng.top_k, queries, table.T, NEIGHBOURS, bias=bias),
        "numgemm int8": partial(ng.top_k, queries, narrow, NEIGHBOURS, bias=bias, a_quantize="int8"),
    }


def k_means(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    centre = points.mean(axis=0)
    points, centroids = points - centre, centroids - centre
    for _ in range(ROUNDS):
        nearest = ng.top_k(points, centroids.T, 1, bias=distance_bias(centroids))[1][:, 0]
        members = csr_array(
            (np.ones(len(points), np.float32), (nearest, np.arange(len(points)))),
            (len(centroids), len(points)),
        )
        sizes = members.sum(axis=1)[:, None]
        centroids = np.where(sizes > 0, members @ points / np.maximum(sizes, 1), centroids)
    return centroids + centre


def faiss_k_means(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    model = faiss.Kmeans(points.shape[1], CLUSTERS, niter=ROUNDS)
    model.train(points, init_centroids=centroids)
    return model.centroids


def main() -> None:
    words, vectors = embedded_words()
    for word in ("violin", "river", "doctor"):
        _, rows = ng.top_k(vectors, vectors[words == word][0], 6)
        print(f"{word}: {', '.join(words[rows[1:]])}")

    failures = []
    # Between unit vectors both orders are the same, so distances are taken on half of each.
    half = vectors[:, : vectors.shape[1] // 2].copy()
    for metric, table in (("Cosine", vectors), ("Euclidean", half)):
        print(f"\n{metric}: {QUERIES} queries, {NEIGHBOURS} of {len(table):,} x {table.shape[1]}")
        queries, exact, is_euclidean = table[:QUERIES], table.astype(np.float64), metric == "Euclidean"
        scores = exact[:QUERIES] @ exact.T + (distance_bias(exact) if is_euclidean else 0)
        truth = np.argpartition(-scores, NEIGHBOURS)[:, :NEIGHBOURS]
        for name, search in searches(queries, table, is_euclidean).items():
            (_, rows), seconds = measure(search, repeats=3)
            recall = (rows[:, :, None] == truth[:, None, :]).any(axis=2).mean()
            print(f"{name:<16} {seconds * 1e3:7.1f} ms   recall {recall:.4f}", flush=True)
            if recall < LEAST_RECALL.get(name, 0):
                failures.append(f"{metric}, {name}: the recall is only {recall:.4f}")

    print(f"\nk-means: {CLUSTERS} clusters, {ROUNDS} rounds")
    for name, cluster in (("faiss", faiss_k_means), ("numgemm", k_means)):
        centroids, seconds = measure(
            partial(cluster, vectors, vectors[:: WORDS // CLUSTERS][:CLUSTERS].copy()), 3
        )
        points, centroids = (x - vectors.mean(axis=0) for x in (vectors, centroids))
        nearest = ng.top_k(points, centroids.T, 1, bias=distance_bias(centroids))[1][:, 0]
        spread = ((points - centroids[nearest]) ** 2).sum(axis=1).mean()
        print(f"{name:<16} {seconds * 1e3:7.1f} ms   mean squared distance {spread:.4f}")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
