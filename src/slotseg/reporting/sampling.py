"""Selects the images that report.html embeds, and computes statistics over all images."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from slotseg.core.segmentation import Segment
from slotseg.editing.decisions import to_percentage
from slotseg.io.sources import subsample_indices
from slotseg.pipeline.export import JobOutput
from slotseg.pipeline.job_index import compute_mean_confidence
from slotseg.pipeline.plan import WorkItem
from slotseg.postprocess.class_assignment import ClassModel
from slotseg.reporting.previews import select_cropped_objects

PERCENTAGE_BINS = 101

_MAX_IMAGES_WITHOUT_SAMPLING = 72
_UNIFORM_SAMPLE_SIZE = 24
_LOW_CONFIDENCE_SAMPLE_SIZE = 32
_CLASS_SAMPLE_SIZE = 24
# Neighboring frames have the same errors, so one frame is selected from each block of this length.
_FRAME_BLOCK_LENGTH = 25


class Overview(NamedTuple):
    """Statistics over all images of a job.

    Attributes:
        notable_items: The least confident images, and those with each class's most typical objects.
        histograms: The object count for each class and confidence in percent, of shape
            (classes, 101).
        empty_image_count: The number of images without an object.
    """

    notable_items: list[WorkItem]
    histograms: np.ndarray
    empty_image_count: int


def sample_work_items(items: list[WorkItem], total_count: int) -> list[WorkItem]:
    """Samples evenly among `total_count` positions. The next of `items` replaces a missing one."""
    is_small = total_count <= _MAX_IMAGES_WITHOUT_SAMPLING
    positions = subsample_indices(total_count, total_count if is_small else _UNIFORM_SAMPLE_SIZE)
    indices = (
        min(bisect_left(items, position, key=lambda item: item.position), len(items) - 1)
        for position in positions
    )
    return [items[index] for index in dict.fromkeys(indices)]


def compute_typicality(segment: Segment, class_id: int, class_model: ClassModel) -> float:
    """Returns the similarity of `segment` to the centroid of `class_id`, weighted by confidence."""
    return float(class_model.centroids[class_id - 1] @ segment.vector) * segment.confidence**0.5


def select_class_images(scores: np.ndarray) -> list[list[int]]:
    """Returns each class's best image indices, given `scores` of shape (classes, images).

    A score of -inf marks an image without an object of the class.
    """
    images_per_class = max(1, _CLASS_SAMPLE_SIZE // max(1, len(scores)))
    best_indices = np.argsort(-scores, 1, kind="stable")[:, :images_per_class]
    return [
        indices[class_scores[indices] > -np.inf].tolist()
        for indices, class_scores in zip(best_indices, scores, strict=True)
    ]


def compute_overview(output: JobOutput) -> Overview:
    """Computes the overview of `output` in one pass over its results."""
    items, class_model = output.items, output.classes.class_model
    histograms = np.zeros((len(class_model.names), PERCENTAGE_BINS), int)
    typicalities = np.full((len(class_model.names), len(items)), -np.inf)
    confidences = []
    for index, item in enumerate(items):
        segments = output.cache.read_record(item).read_segments()
        confidences.append(compute_mean_confidence(segments))
        objects = [segment for segment in segments if not segment.background]
        cropped_ids = {segment.id for segment in select_cropped_objects(objects)}
        class_ids = output.classes.get_image_class_ids(index)
        for segment, class_id in zip(objects, class_ids, strict=True):
            histograms[class_id - 1, to_percentage(segment.confidence)] += 1
            if segment.id in cropped_ids:
                typicality = compute_typicality(segment, class_id, class_model)
                cell = class_id - 1, index
                typicalities[cell] = max(typicalities[cell], typicality)

    notable_indices = _select_least_confident(items, confidences)
    for indices in select_class_images(typicalities):
        notable_indices += indices
    empty_image_count = int(np.count_nonzero(np.diff(output.classes.offsets) == 0))
    return Overview([items[index] for index in notable_indices], histograms, empty_image_count)


def _select_least_confident(items: list[WorkItem], confidences: list[float]) -> list[int]:
    indices_by_block: dict[object, int] = {}
    for index in np.argsort(confidences, kind="stable").tolist():
        clip = items[index].clip
        indices_by_block.setdefault((clip, index // _FRAME_BLOCK_LENGTH) if clip else index, index)
    return list(indices_by_block.values())[:_LOW_CONFIDENCE_SAMPLE_SIZE]
