"""Readers for annotated data sets, and the rules that split them."""

from slotseg.datasets.loading import (
    find_labelled_splits,
    find_training_split,
    group_samples_by_path,
    open_dataset,
    open_validation_split,
)

__all__ = [
    "find_labelled_splits",
    "find_training_split",
    "group_samples_by_path",
    "open_dataset",
    "open_validation_split",
]
