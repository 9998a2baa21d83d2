"""The images that a run trains on, whatever their source."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from slotseg.core.errors import SlotsegError, format_command, format_setting
from slotseg.core.progress import log_message
from slotseg.core.types import MAX_SLOTS, Pixels
from slotseg.datasets.base import Dataset
from slotseg.evaluation.protocols import Protocol, get_protocol
from slotseg.evaluation.segmentation import relabel_sequentially
from slotseg.io.cache import hash_value
from slotseg.io.entries import Entry
from slotseg.io.packed import hash_file_stats, pack_images
from slotseg.io.sources import Source

_INSPECTED_SAMPLE_COUNT = 64


class TrainingData(NamedTuple):
    """Unlabelled images, and the protocol whose crop is applied to them."""

    source: Source
    protocol: Protocol = get_protocol("whole-image")

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        """Returns the images of `dataset`, without their labels."""
        entries = (
            Entry.from_reader(sample.name, sample.read_image, sample.path)
            for sample in dataset.samples
        )
        return cls(Source(entries), get_protocol(dataset.protocol))

    def count_images(self, max_images: int | None) -> int:
        """Returns the number of images, capped at `max_images` unless that is None."""
        return min(len(self.source), max_images or len(self.source))

    def iterate_images(self, max_images: int | None) -> Iterator[Pixels]:
        """Yields the crops of at most `max_images` evenly spaced images, skipping corrupt ones."""
        for image in self.source.subsample(self.count_images(max_images)):
            yield self.protocol.crop_array(image.pixels)

    def pack_images(self, size: int, max_images: int | None) -> np.ndarray:
        """Returns `iterate_images` as a cached uint8 array of shape (images, size, size, 3)."""
        count = self.count_images(max_images)
        digests = [entry.compute_digest() for entry in self.source.entries]
        key = hash_value([*digests, self.protocol.crop, count])
        return pack_images(key, partial(self.iterate_images, max_images), count, size)


def pack_samples(dataset: Dataset, size: int) -> np.ndarray:
    """Returns the crops of `dataset` as a cached uint8 array of shape (samples, size, size, 3).

    Raises:
        SlotsegError: If an image is corrupt, since the rows must line up with the samples.
    """
    protocol, samples = get_protocol(dataset.protocol), dataset.samples

    def read_crops() -> Iterator[Pixels]:
        return (protocol.crop_array(sample.read_image()) for sample in samples)

    names = [sample.name for sample in samples]
    key = hash_file_stats((sample.path for sample in samples), protocol.crop, names)
    return pack_images(key, read_crops, len(samples), size)


def log_unused_labels(dataset: Dataset, slot_count: int | None) -> None:
    """Logs that training ignores the labels, and whether the scenes need more slots.

    Args:
        dataset: The training split.
        slot_count: The model's slot count, or None if it has no fixed one.
    """
    log_message(
        "Training ignores the labels. They only score held-out images, here and in "
        f"{format_command('eval')}."
    )
    if slot_count is None:
        return
    max_object_count = 0
    for sample in dataset.subsample(_INSPECTED_SAMPLE_COUNT).samples:
        # Training needs no masks, so an invalid one is no error here.
        with suppress(SlotsegError):
            labels = get_protocol(dataset.protocol).crop_array(sample.read_ground_truth())
            max_object_count = max(max_object_count, int(relabel_sequentially(labels).max()))
    if max_object_count >= slot_count:
        remedy = format_setting("grouping.slots", min(max_object_count + 1, MAX_SLOTS))
        log_message(
            f"Some scenes have {max_object_count} objects and a background, and there are only "
            f"{slot_count} slots, so objects will merge. Use {remedy}."
        )
