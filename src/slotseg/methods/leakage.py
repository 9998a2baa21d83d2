"""Keeps the images that a run was trained on out of its scores.

A run records a digest of the decoded pixels of each training image. The digest survives renaming,
copying and lossless conversion, but not resizing or lossy re-encoding.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path

from slotseg.core.errors import SlotsegError, format_option
from slotseg.core.progress import format_count, log_message, track_progress
from slotseg.core.types import Pixels
from slotseg.datasets import find_training_split
from slotseg.datasets.base import Dataset, Sample
from slotseg.io.cache import hash_array, hash_value
from slotseg.io.reader import FrameReader
from slotseg.io.sources import Source
from slotseg.runs.records import TRAINING_DIRECTORIES, TRAINING_IMAGES, TRAINING_SPLIT_PREFIX
from slotseg.runs.run import Run


def hash_image(pixels: Pixels) -> str:
    """Returns the content digest of a decoded, uncropped image."""
    return hash_array(pixels)


def iterate_renderings(source: Source) -> Iterator[Pixels]:
    """Yields each image of `source`, and also its default rendering wherever that differs.

    A channel selection or a clip's shared intensity range changes the pixels, and data set readers
    apply neither.
    """
    altered_frames: dict[FrameReader, set[int]] = defaultdict(set)
    for image in track_progress(source, "Indexing images", len(source)):
        yield image.pixels
        reader = image.entry and image.entry.read
        if isinstance(reader, FrameReader) and image.raw_image:
            is_rescaled = reader.shared_ranges and image.raw_image.needs_scaling
            if is_rescaled or reader.options.channels:
                altered_frames[reader].add(image.frame)
    for reader, frame_indices in altered_frames.items():
        for frame in FrameReader(reader.name, reader.decode)(frame_indices, lambda _: None):
            yield frame.pixels


def record_training_images(
    run: Run,
    images: Iterable[Pixels],
    parents: Iterable[Run] = (),
    known_digests: Iterable[str] = (),
) -> None:
    """Stores the digests of the images that `run` trains on.

    Args:
        run: The run. Its earlier record is replaced.
        images: The decoded, uncropped training images.
        parents: The runs whose weights or examples it starts from, besides its `initial_run`.
            Their digests are inherited.
        known_digests: The digests of further training images, whose pixels are not at hand.
    """
    parents = [*parents, run.initial_run] if run.initial_run else parents
    digests = set(map(hash_image, images)).union(known_digests, *map(read_training_images, parents))
    run.save_record(TRAINING_IMAGES, sorted(digests))


def read_training_images(run: Run) -> frozenset[str]:
    """Returns the digests of the images that `run` or its ancestors were trained on."""
    records = map(run.read_record, (TRAINING_IMAGES, TRAINING_DIRECTORIES))
    return frozenset(digest for record in records for digest in record or ())


def exclude_training_images(samples: Sequence[Sample], *runs: Run) -> list[Sample]:
    """Returns the samples that none of `runs` was trained on.

    A clip or stack with one training frame is excluded whole, since its frames are near-duplicates.
    """
    digests = frozenset[str]().union(*map(read_training_images, runs))
    if not digests:
        return list(samples)
    trained_groups: set[Hashable] = set()
    for sample in samples:
        if sample.group not in trained_groups and hash_image(sample.read_image()) in digests:
            trained_groups.add(sample.group)
    return [sample for sample in samples if sample.group not in trained_groups]


def select_held_out_images(dataset: Dataset, path: Path, run: Run) -> Dataset:
    """Removes the training images of `run` from a split of the data set `path`, and logs that.

    Raises:
        SlotsegError: If no image remains.
    """
    trained_groups = _find_training_split_groups(path, run)
    samples = [sample for sample in dataset.samples if sample.group not in trained_groups]
    samples = exclude_training_images(samples, run)
    report_exclusions(len(dataset.samples) - len(samples), len(samples), "image", path)
    return dataset._replace(samples=samples)


def report_exclusions(excluded_count: int, remaining_count: int, noun: str, path: object) -> None:
    """Logs how many items of the data set `path`, called `noun`, were left out of the scores.

    Raises:
        SlotsegError: If `remaining_count` is 0.
    """
    excluded = format_count(excluded_count, noun)
    if not remaining_count:
        raise SlotsegError(
            f"Nothing is left to score in {path}: the run was trained on its {excluded}. Score "
            f"other data, or pass {format_option('include_training', True)} for training scores."
        )
    if excluded_count:
        log_message(f"Left out {excluded} in {path} that the run was trained on.")


def _find_training_split_groups(path: Path, run: Run) -> set[Hashable]:
    """Returns the training split's groups, if `run` records that split and not its images.

    The split is identified by its data set's path or by its first image.
    """
    records = read_training_images(run)
    if not any(record.startswith(TRAINING_SPLIT_PREFIX) for record in records):
        return set()
    training = find_training_split(path)
    if training is None:
        return set()
    keys = hash_value(str(path.resolve())), hash_image(training.samples[0].read_image())
    if any(TRAINING_SPLIT_PREFIX + key in records for key in keys):
        return {sample.group for sample in training.samples}
    return set()
