"""Assigns a class id to every object of a job, from a classifier or by clustering."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np
import scipy
from safetensors.numpy import load, save

from slotseg.core.segmentation import Segment
from slotseg.datasets.class_names import MAX_CLASSES, UNNAMED_CLASS
from slotseg.io.cache import hash_array
from slotseg.io.sources import subsample_indices
from slotseg.postprocess.clustering import MERGE_SIMILARITY, EmbeddingSample, fit_centroids

_SAMPLE_SIZE = 1500
_MIN_SAMPLES_PER_IMAGE = 30
# This fraction of a cluster's objects is below its similarity threshold. A cluster whose fraction
# is `_OUTLIER_EXCESS` times as large on new images is assumed to hold a new class.
_OUTLIER_FRACTION = 0.1
_OUTLIER_EXCESS = 3
_MIN_OUTLIERS = 5
_MAX_PART_AREA_RATIO = 0.5

ObjectReader = Callable[[], Iterable[list[Segment]]]
"""Yields the objects of each image. It is called once for each pass over the job."""


class ClassModel(Protocol):
    """Maps embeddings to class ids, which count from 1."""

    @property
    def names(self) -> list[str]:
        """The class names, in id order."""

    @property
    def class_keys(self) -> list[str]:
        """An identifier for each class that does not change when classes are added."""

    @property
    def centroids(self) -> np.ndarray:
        """Unit vectors of shape (classes, dim)."""

    def predict_ids(self, embeddings: np.ndarray) -> np.ndarray:
        """Returns the best class id for each of `embeddings`, of shape (objects, dim)."""


class ClusterModel(NamedTuple):
    """A nearest-centroid `ClassModel`, fitted without labels.

    Attributes:
        centroids: Unit vectors of shape (clusters, dim).
        min_similarities: For each cluster, the cosine similarity to its centroid below which an
            object is an outlier.
    """

    centroids: np.ndarray
    min_similarities: np.ndarray

    @property
    def names(self) -> list[str]:
        """The cluster names, in id order."""
        if len(self.centroids) <= 1:
            return [UNNAMED_CLASS]
        return [f"kind-{class_id}" for class_id in range(1, len(self.centroids) + 1)]

    @property
    def class_keys(self) -> list[str]:
        """A digest of each centroid."""
        digests = [hash_array(centroid)[:16] for centroid in self.centroids]
        return [f"cluster:{digest}" for digest in digests or ["empty"]]

    def predict_ids(self, embeddings: np.ndarray) -> np.ndarray:
        """Returns the nearest centroid's id for each of `embeddings`, of shape (objects, dim)."""
        if len(self.centroids) == 0 or len(embeddings) == 0:
            return np.ones(len(embeddings), int)
        return self.compute_similarities(embeddings).argmax(1) + 1

    def compute_similarities(self, embeddings: np.ndarray) -> np.ndarray:
        """Returns cosine similarities of shape (objects, clusters) for unit `embeddings`."""
        return embeddings.astype(np.float32).reshape(-1, self.centroids.shape[1]) @ self.centroids.T

    def to_bytes(self) -> bytes:
        """Serializes the model as safetensors."""
        return save({name: np.ascontiguousarray(array) for name, array in self._asdict().items()})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Deserializes the `content` that `to_bytes` returned."""
        return cls(**load(content))


class ClassAssignment(NamedTuple):
    """The class of every object of a job.

    Attributes:
        class_ids: Shape (objects,), ordered by image.
        offsets: The index of each image's first object in `class_ids`, of shape (images + 1,).
        class_model: The model that defines the ids.
    """

    class_ids: np.ndarray
    offsets: np.ndarray
    class_model: ClassModel

    def get_image_class_ids(self, image_index: int) -> list[int]:
        """Returns the class id of each object in the image at `image_index`."""
        return self.class_ids[self.offsets[image_index] : self.offsets[image_index + 1]].tolist()

    def get_image_classes(self, image_index: int) -> list[tuple[int, str]]:
        """Returns the class id and name of each object in the image at `image_index`."""
        names = self.class_model.names
        class_ids = self.get_image_class_ids(image_index)
        return [(class_id, names[class_id - 1]) for class_id in class_ids]


class PreviousClasses(NamedTuple):
    """The clusters of an earlier job with the same model, settings and output directory.

    Attributes:
        cluster_model: The clusters, which keep their ids.
        class_ids: For each image that the earlier job had, by its index in the current job, the
            class ids of its objects.
    """

    cluster_model: ClusterModel
    class_ids: Mapping[int, Sequence[int]]


def assign_classes(
    read_objects: ObjectReader,
    track_ids: Iterable[np.ndarray],
    cluster_count: int | None,
    class_model: ClassModel | None = None,
    previous: PreviousClasses | None = None,
) -> ClassAssignment:
    """Assigns a class id to every object. New clusters are numbered by descending size.

    Args:
        read_objects: Yields the objects of each image.
        track_ids: For each image, a job-wide id for each object. All objects with one id get the
            same class.
        cluster_count: The number of clusters to fit in place of `class_model`. None selects the
            number automatically.
        class_model: The run's classifier, or its clusters, which are extended for outliers.
        previous: The clusters of an earlier job. Its objects keep their class ids.

    Returns:
        The class ids, and the model that defines them.
    """
    track_ids = list(track_ids)
    offsets = np.cumsum([0, *map(len, track_ids)])
    if cluster_count:
        class_model = None
    if offsets[-1] == 0:
        empty_model = ClusterModel(np.zeros((0, 0), np.float32), np.zeros(0, np.float32))
        return ClassAssignment(np.zeros(0, np.uint8), offsets, class_model or empty_model)

    fixed_ids = np.zeros(offsets[-1], int)
    if class_model is None or isinstance(class_model, ClusterModel):
        if previous:
            class_model = previous.cluster_model
            for image_index, class_ids in previous.class_ids.items():
                fixed_ids[offsets[image_index] : offsets[image_index + 1]] = class_ids
        if class_model is None or not fixed_ids.all():
            class_model = _fit_clusters(
                class_model, read_objects, np.diff(offsets), cluster_count, fixed_ids == 0
            )
    predicted_ids = _predict_all_ids(class_model, read_objects)
    voted_ids = _vote_per_track(np.concatenate(track_ids), predicted_ids, fixed_ids)
    return ClassAssignment(voted_ids.astype(np.uint8), offsets, class_model)


def _predict_all_ids(class_model: ClassModel, read_objects: ObjectReader) -> np.ndarray:
    batches = (np.array([segment.vector for segment in objects]) for objects in read_objects())
    return np.concatenate([class_model.predict_ids(embeddings) for embeddings in batches])


def _fit_clusters(
    existing: ClusterModel | None,
    read_objects: ObjectReader,
    object_counts: np.ndarray,
    cluster_count: int | None,
    is_unassigned: np.ndarray,
) -> ClusterModel:
    """Fits clusters, or appends clusters to the `existing` ones.

    A new cluster is kept only if it is nearest to an object for which `is_unassigned` is true.
    """
    sample = _sample_objects(read_objects, object_counts)
    if not cluster_count:
        sample = sample.select_confident()
    if existing and len(existing.centroids):
        existing_count = len(existing.centroids)
        new_centroids = _fit_new_centroids(existing, sample, cluster_count)
        if new_centroids is None:
            return existing
        centroids = np.concatenate([existing.centroids, new_centroids])
    else:
        existing_count = 0
        centroids = fit_centroids(sample, cluster_count)

    candidate = ClusterModel(centroids[:MAX_CLASSES], np.zeros(0))
    predicted_ids = _predict_all_ids(candidate, read_objects)[is_unassigned]
    sizes = np.bincount(predicted_ids - 1, minlength=len(centroids))
    order = list(range(existing_count))
    order += [
        index
        for index in np.argsort(-sizes, kind="stable").tolist()
        if index >= existing_count and sizes[index] > 0
    ]
    similarities = candidate.compute_similarities(sample.embeddings)
    min_similarities = np.zeros(len(order), np.float32)
    for position, index in enumerate(order):
        member_similarities = similarities[similarities.argmax(1) == index, index]
        if len(member_similarities):
            min_similarities[position] = np.quantile(member_similarities, _OUTLIER_FRACTION)
    return ClusterModel(centroids[order], min_similarities)


def _fit_new_centroids(
    existing: ClusterModel, sample: EmbeddingSample, cluster_count: int | None
) -> np.ndarray | None:
    """Returns centroids to append to `existing`, or None if it already covers `sample`."""
    if cluster_count:
        if len(existing.centroids) >= cluster_count:
            return None
        centroids = fit_centroids(sample, cluster_count)
        matched_rows, _ = scipy.optimize.linear_sum_assignment(
            existing.compute_similarities(centroids), maximize=True
        )
        return np.delete(centroids, matched_rows, 0)
    outliers = _select_outliers(sample, existing)
    if len(outliers.embeddings) < _MIN_OUTLIERS:
        return None
    centroids = fit_centroids(outliers, None)
    return centroids[existing.compute_similarities(centroids).max(1) < MERGE_SIMILARITY]


def _sample_objects(read_objects: ObjectReader, object_counts: np.ndarray) -> EmbeddingSample:
    """Samples several objects from each of a subset of images, which preserves co-occurrence."""
    nonempty_indices = np.flatnonzero(object_counts)
    max_per_image = max(_MIN_SAMPLES_PER_IMAGE, _SAMPLE_SIZE // len(nonempty_indices))
    mean_per_image = object_counts[nonempty_indices].clip(max=max_per_image).mean()
    image_count = max(1, int(_SAMPLE_SIZE / mean_per_image))
    positions = subsample_indices(len(nonempty_indices), image_count)
    selected_indices = set(nonempty_indices[positions].tolist())
    batches = []
    for image_index, objects in enumerate(read_objects()):
        if image_index not in selected_indices:
            continue
        sampled = [objects[row] for row in subsample_indices(len(objects), max_per_image)]
        embeddings = np.array([segment.vector for segment in sampled])
        confidences = np.array([segment.confidence for segment in sampled])
        confidences[_detect_parts(sampled, objects)] = 0
        batches.append((embeddings, confidences, [image_index] * len(sampled)))
    return EmbeddingSample(*map(np.concatenate, zip(*batches, strict=True)))


def _detect_parts(candidates: list[Segment], objects: list[Segment]) -> np.ndarray:
    """Returns whether each of `candidates` touches the box of a much larger one of `objects`."""
    boxes = np.array([segment.box for segment in objects])
    areas = np.array([segment.area for segment in objects])
    starts = boxes[:, :2]
    ends = starts + boxes[:, 2:]
    is_part = []
    for segment in candidates:
        start = np.array(segment.box[:2])
        is_adjacent = ((starts <= start + segment.box[2:]) & (ends >= start)).all(1)
        is_part.append(segment.area < _MAX_PART_AREA_RATIO * areas[is_adjacent].max())
    return np.array(is_part)


def _select_outliers(sample: EmbeddingSample, model: ClusterModel) -> EmbeddingSample:
    """Returns the outliers of the clusters that have far more of them than when fitted."""
    similarities = model.compute_similarities(sample.embeddings)
    labels = similarities.argmax(1)
    is_outlier = similarities.max(1) < model.min_similarities[labels]
    max_outlier_counts = _OUTLIER_EXCESS * _OUTLIER_FRACTION * np.bincount(labels)
    has_excess = np.bincount(labels, is_outlier) > max_outlier_counts
    return sample.select_rows(is_outlier & has_excess[labels])


def _vote_per_track(
    track_ids: np.ndarray, class_ids: np.ndarray, fixed_ids: np.ndarray
) -> np.ndarray:
    """Returns for each object its track's nonzero fixed id, or else its most frequent class id."""
    track_indices = np.unique(track_ids, return_inverse=True)[1]
    radix = MAX_CLASSES + 1
    pairs, vote_counts = np.unique(track_indices * radix + class_ids, return_counts=True)
    pairs = pairs[np.lexsort((vote_counts, pairs // radix))]
    is_majority = np.diff(pairs // radix, append=-1) != 0
    track_class_ids = pairs[is_majority] % radix
    is_fixed = fixed_ids > 0
    track_class_ids[track_indices[is_fixed]] = fixed_ids[is_fixed]
    return track_class_ids[track_indices]
