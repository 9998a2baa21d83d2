"""The distance between the distributions of real and generated images."""

import numpy as np


def compute_frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the squared Fréchet distance between Gaussians fitted to two feature sets.

    Args:
        first: Features of shape (images, channels).
        second: Features with the same channel count.
    """
    means = [features.mean(0, dtype=np.float64) for features in (first, second)]
    # Each covariance is R'R, so the trace of their product's root is the nuclear norm of R1 R2'.
    roots = [
        np.linalg.qr(features - mean, mode="r") / np.sqrt(len(features) - 1)
        for features, mean in zip((first, second), means, strict=True)
    ]
    total_variance = sum(np.square(root).sum() for root in roots)
    cross_trace = np.linalg.norm(roots[0] @ roots[1].T, "nuc")
    return float(np.square(means[0] - means[1]).sum() + total_variance - 2 * cross_trace)
