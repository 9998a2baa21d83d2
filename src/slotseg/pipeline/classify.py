"""Stage 3: assigns a class id to every object of a job."""

from collections.abc import Iterator

import numpy as np

from slotseg.core.segmentation import Segment
from slotseg.pipeline.cache import ResultCache
from slotseg.pipeline.job_index import JobIndex
from slotseg.pipeline.plan import WorkItem, group_by_clip
from slotseg.postprocess.class_assignment import (
    ClassAssignment,
    ClassModel,
    PreviousClasses,
    assign_classes,
)

_MAX_IDS_PER_CLIP = 2**24


def classify_objects(
    items: list[WorkItem],
    cache: ResultCache,
    cluster_count: int | None,
    class_model: ClassModel | None,
    previous_index: JobIndex | None = None,
) -> ClassAssignment:
    """Classifies or clusters the objects' embeddings. All objects of one track get one class.

    Args:
        items: The work items that have a result.
        cache: Holds those results.
        cluster_count: The number of clusters to fit in place of `class_model`. None selects the
            number automatically.
        class_model: The run's own classes or clusters, if it has any.
        previous_index: The index of an earlier job with the same model and `cluster_count`. Its
            clusters and its objects keep their class ids.
    """

    def read_objects() -> Iterator[list[Segment]]:
        return (cache.read_record(item).read_objects() for item in items)

    # Segment ids are unique within an image or clip, and this offset makes them unique in the job.
    clip_starts = {clip: frames[0].position for clip, frames in group_by_clip(items).items()}
    track_ids = (
        np.array([segment.id for segment in objects], np.int64)
        + _MAX_IDS_PER_CLIP * (clip_starts[item.clip] if item.clip else item.position)
        for item, objects in zip(items, read_objects(), strict=True)
    )
    previous = _match_previous_classes(items, cache, previous_index) if previous_index else None
    return assign_classes(read_objects, track_ids, cluster_count, class_model, previous)


def _match_previous_classes(
    items: list[WorkItem], cache: ResultCache, index: JobIndex
) -> PreviousClasses | None:
    """Returns the clusters of `index`, or None if they do not apply to the current embeddings."""
    embedding_dim = cache.read_record(items[0]).vectors.shape[1]
    if index.cluster_model is None or index.cluster_model.centroids.shape[1] != embedding_dim:
        return None
    previous_indices = {image.key: position for position, image in enumerate(index.images)}
    class_ids = {
        position: index.class_ids[index.get_object_rows(previous_indices[item.key])].tolist()
        for position, item in enumerate(items)
        if item.key in previous_indices
    }
    return PreviousClasses(index.cluster_model, class_ids)
