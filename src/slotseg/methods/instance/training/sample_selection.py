"""Selects the annotated images that fine-tuning trains on, holds out and scores."""

from slotseg.datasets.base import Sample
from slotseg.io.sources import subsample_indices
from slotseg.methods.leakage import exclude_training_images
from slotseg.runs.run import Run

_HELD_OUT_FRACTION = 0.2
_MAX_SCORED_IMAGES = 10
_MAX_VALIDATION_IMAGES = 100
_NEGATIVE_QUOTA = 0.25


def split_by_polarity(samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Returns the `samples` with an annotated object, and those that are annotated as empty.

    An image with no label file, or with nothing but crowd regions, is in neither list.
    """
    positives, negatives = [], []
    for sample in samples:
        objects = sample.list_objects()
        if not all(annotation.is_crowd for annotation in objects):
            positives.append(sample)
        elif sample.is_annotated and not objects:
            negatives.append(sample)
    return positives, negatives


def subsample_training_images(
    positives: list[Sample], negatives: list[Sample], max_count: int | None
) -> tuple[list[Sample], list[Sample]]:
    """Limits `positives` and `negatives` to `max_count` evenly spaced images in all.

    Negatives displace positives only up to a quarter of `max_count`.
    """
    if max_count is None:
        return positives, negatives
    negative_count = max(max_count - len(positives), int(_NEGATIVE_QUOTA * max_count))
    negatives = subsample_list(negatives, negative_count)
    return subsample_list(positives, max_count - len(negatives)), negatives


def select_validation_images(samples: list[Sample]) -> list[Sample]:
    """Returns a bounded number of the annotated `samples`, empty ones included."""
    annotated = [sample for sample in samples if sample.is_annotated]
    return subsample_list(annotated, _MAX_VALIDATION_IMAGES)


def select_scored_images(samples: list[Sample]) -> list[Sample]:
    """Returns those of `samples` on which two models are compared."""
    return subsample_list(samples, _MAX_SCORED_IMAGES)


def select_held_out(samples: list[Sample], parent_run: Run) -> list[Sample]:
    """Selects positives and negatives that `parent_run` was not trained on, by whole clips."""
    unseen_groups = {sample.group for sample in exclude_training_images(samples, parent_run)}
    positives, negatives = split_by_polarity(samples)
    positive_groups = dict.fromkeys(sample.group for sample in positives)
    negative_groups = dict.fromkeys(
        sample.group for sample in negatives if sample.group not in positive_groups
    )
    held_out_groups = set()
    for groups in positive_groups, negative_groups:
        count = max(1, round(len(groups) * _HELD_OUT_FRACTION))
        count = min(count, _MAX_SCORED_IMAGES, max(0, len(groups) - 1))
        candidates = [group for group in groups if group in unseen_groups]
        held_out_groups.update(subsample_list(candidates, count))
    return [sample for sample in samples if sample.group in held_out_groups]


def subsample_list[Item](items: list[Item], max_count: int) -> list[Item]:
    """Returns at most `max_count` evenly spaced `items`."""
    return [items[index] for index in subsample_indices(len(items), max_count)]
