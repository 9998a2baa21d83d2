"""Ward clustering of unit embeddings, with the cluster count selected by silhouette score."""

from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

MERGE_SIMILARITY = 0.8
"""Two clusters are merged if the cosine similarity of their centroids is at least this."""

_MAX_CLUSTERS = 30
_MIN_MEAN_CLUSTER_SIZE = 4
_KMEANS_ITERATIONS = 5
# The silhouette score favors a few broad clusters, so the finest partition is selected among those
# that reach this fraction of the best score.
_SILHOUETTE_TOLERANCE = 0.95
_HIGH_CONFIDENCE = 0.7
_RELATED_SIMILARITY = 0.5
_FRAGMENT_SIZE_RATIO = 0.25
_DENSE_OBJECTS_PER_IMAGE = 5
_MIN_COOCCURRENCE = 0.15
_EPSILON = 1e-8


class EmbeddingSample(NamedTuple):
    """The objects that clusters are fitted on.

    Attributes:
        embeddings: Unit vectors of shape (objects, dim).
        confidences: Shape (objects,). 0 marks a probable part of a larger object.
        image_indices: The image of each object, of shape (objects,).
    """

    embeddings: np.ndarray
    confidences: np.ndarray
    image_indices: np.ndarray

    def select_rows(self, keep_mask: np.ndarray) -> "EmbeddingSample":
        """Returns the objects for which `keep_mask`, of shape (objects,), is true."""
        return EmbeddingSample(*(column[keep_mask] for column in self))

    def select_confident(self) -> "EmbeddingSample":
        """Returns the high-confidence objects: at least half of those that are not parts.

        Low-confidence masks are often object parts, which would form clusters of their own.
        """
        positive = self.confidences[self.confidences > 0]
        median = np.median(positive) if len(positive) else 0
        return self.select_rows(self.confidences >= min(_HIGH_CONFIDENCE, median))


def fit_centroids(sample: EmbeddingSample, cluster_count: int | None) -> np.ndarray:
    """Clusters `sample` by Ward linkage, followed by spherical k-means.

    Args:
        sample: At least one object.
        cluster_count: The maximum number of clusters, or None to select it automatically.

    Returns:
        Unit centroids of shape (clusters, dim).
    """
    embeddings = sample.embeddings
    labels = _cut_ward_tree(embeddings, cluster_count)
    for _ in range(_KMEANS_ITERATIONS):
        centroids = _compute_centroids(embeddings, labels)
        labels = (embeddings @ centroids.T).argmax(1)
    if cluster_count:
        return centroids
    labels = _merge_similar_clusters(sample, labels)
    centroids = _compute_centroids(embeddings, labels)
    sizes = np.unique(labels, return_counts=True)[1]
    # A small cluster next to a large one holds that cluster's outliers and partial masks.
    is_much_smaller = sizes[:, None] < _FRAGMENT_SIZE_RATIO * sizes
    is_related = centroids @ centroids.T >= _RELATED_SIMILARITY
    return centroids[~(is_much_smaller & is_related).any(1)]


def compute_silhouette(distances: np.ndarray, labels: np.ndarray) -> float:
    """Computes the mean silhouette coefficient.

    Args:
        distances: Pairwise distances of shape (objects, objects).
        labels: Consecutive cluster indices from 0, of shape (objects,).

    Returns:
        A score from -1 to 1, or 0 for a single cluster.
    """
    membership = labels[:, None] == np.arange(labels.max() + 1)
    if membership.shape[1] < 2:
        return 0.0
    distance_sums = distances @ membership.astype(distances.dtype)
    sizes = membership.sum(0)
    intra_distances = distance_sums[membership] / (sizes[labels] - 1).clip(1)
    inter_distances = np.where(membership, np.inf, distance_sums / sizes).min(1)
    scales = np.maximum(intra_distances, inter_distances).clip(_EPSILON)
    return float(np.mean((sizes[labels] > 1) * (inter_distances - intra_distances) / scales))


def _cut_ward_tree(embeddings: np.ndarray, cluster_count: int | None) -> np.ndarray:
    """Returns each embedding's cluster index, from 0."""
    max_count = min(_MAX_CLUSTERS, len(embeddings) // _MIN_MEAN_CLUSTER_SIZE)
    candidate_counts = [cluster_count] if cluster_count else range(2, max_count + 1)
    if not candidate_counts or len(embeddings) < 2:
        return np.zeros(len(embeddings), int)
    distances = np.sqrt((2 - 2 * embeddings @ embeddings.T).clip(0))
    np.fill_diagonal(distances, 0)
    tree = linkage(squareform(distances, checks=False), "ward")
    partitions = [fcluster(tree, count, "maxclust") - 1 for count in candidate_counts]
    scores = np.array([compute_silhouette(distances, labels) for labels in partitions])
    min_score = min(scores.max(), _SILHOUETTE_TOLERANCE * scores.max())
    return partitions[np.flatnonzero(scores >= min_score)[-1]]


def _compute_centroids(embeddings: np.ndarray, labels: np.ndarray) -> np.ndarray:
    sums = (np.unique(labels)[:, None] == labels) @ embeddings
    return sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(_EPSILON)


def _merge_similar_clusters(sample: EmbeddingSample, labels: np.ndarray) -> np.ndarray:
    """Greedily merges clusters with similar centroids, and returns the new `labels`.

    Two dense clusters that never share an image get a lower threshold: what separates them is
    probably the imaging conditions, not the object class.
    """
    image_indices = np.unique(sample.image_indices, return_inverse=True)[1]
    while len(cluster_ids := np.unique(labels)) > 1:
        counts = np.zeros((len(cluster_ids), image_indices.max() + 1))
        np.add.at(counts, (np.searchsorted(cluster_ids, labels), image_indices), 1)
        sizes = counts.sum(1)
        is_dense = np.square(counts).sum(1) >= _DENSE_OBJECTS_PER_IMAGE * sizes
        shared_counts = np.minimum(counts[:, None], counts).sum(2)
        cooccurrence = shared_counts / np.minimum(sizes[:, None], sizes)
        is_disjoint = is_dense[:, None] & is_dense & (cooccurrence < _MIN_COOCCURRENCE)
        thresholds = np.where(is_disjoint, _RELATED_SIMILARITY, MERGE_SIMILARITY)
        centroids = _compute_centroids(sample.embeddings, labels)
        margins = centroids @ centroids.T - thresholds - 2 * np.eye(len(cluster_ids))
        if margins.max() < 0:
            break
        target_id, source_id = cluster_ids[list(np.unravel_index(margins.argmax(), margins.shape))]
        labels = np.where(labels == source_id, target_id, labels)
    return labels
