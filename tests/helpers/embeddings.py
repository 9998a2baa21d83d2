"""Synthetic object embeddings."""

import numpy as np

EMBEDDING_DIM = 40


def sample_embeddings(axes, seed=0, noise=0.05):
    """Returns one unit vector near each of the coordinate `axes`."""
    offsets = np.random.default_rng(seed).normal(0, noise, (len(axes), EMBEDDING_DIM))
    embeddings = np.eye(EMBEDDING_DIM)[axes] + offsets
    return (embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)).astype(np.float32)
