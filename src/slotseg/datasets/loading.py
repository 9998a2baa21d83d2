"""Detects the layout of an annotated data set and opens its splits."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from operator import attrgetter
from pathlib import Path

from slotseg.core.errors import SlotsegError, format_option
from slotseg.core.progress import log_message
from slotseg.datasets import clevrtex, coco, label_maps, movi, ptr, super_clevr, voc, yolo
from slotseg.datasets.base import Dataset, DatasetLoaders, Sample
from slotseg.datasets.splits import (
    NoSuchSplitError,
    Split,
    load_split,
    partition_splits,
    select_split,
)
from slotseg.io.listing import require_path

_LAYOUTS = movi, super_clevr, ptr, clevrtex, voc, label_maps, coco, yolo
_ANNOTATION_DIRECTORIES = "annotations", "masks", "labels", "SegmentationObject"


class _DeclaredSplits:
    """The splits of the first layout that recognises `path`. Each is loaded at most once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        loaders: DatasetLoaders = next(filter(None, (m.find_splits(path) for m in _LAYOUTS)), {})
        self.loaders = {name: cache(loader) for name, loader in loaders.items()}
        self._sample_loaders: dict[str, Callable[[], list[Sample]]] = {
            name: partial(self._load_samples, name) for name in loaders
        }

    def open(self, split: str | None) -> Dataset:
        selection = load_split(self._sample_loaders, split, attrgetter("group"), self._path)
        return self._build_dataset(selection)

    def partition(self) -> tuple[Dataset, Dataset]:
        parts = partition_splits(self._sample_loaders, attrgetter("group"), self._path)
        training, validation = map(self._build_dataset, parts)
        if parts[0].name == parts[1].name:
            validation = validation._replace(unlabelled=())
        return training, validation

    def _load_samples(self, name: str) -> list[Sample]:
        return self.loaders[name]().samples

    def _build_dataset(self, split: Split[Sample]) -> Dataset:
        return self.loaders[split.name]()._replace(samples=split.items)


def open_dataset(path: str | os.PathLike[str], split: str | None = None) -> Dataset:
    """Opens one split of an annotated data set.

    Args:
        path: The data set's directory, a COCO JSON file or a YOLO YAML file.
        split: The split's name. None selects the validation split, else the test split, else the
            only split.

    Raises:
        SlotsegError: If no layout is recognised, the annotations are invalid, or the split is
            unknown or empty.
    """
    dataset = _require_splits(require_path(path)).open(split)
    if not dataset.samples:
        raise SlotsegError(
            f"The split {split or 'val'!r} of {path} has no images. Add some, or choose another "
            f"with {format_option('split')}."
        )
    return dataset


def find_training_split(path: Path) -> Dataset | None:
    """Returns the images that `train` uses, unlabelled ones included.

    Returns:
        None if `path` is not an annotated data set with a training split.
    """
    splits = _DeclaredSplits(path)
    if not splits.loaders:
        return None
    try:
        training, _ = splits.partition()
    except NoSuchSplitError:
        log_message(f"{path} has no single training split: all of it is trained on, none scored.")
        return None
    if not training.samples:
        return None
    return training._replace(samples=[*training.samples, *training.unlabelled])


def open_validation_split(path: Path) -> Dataset:
    """Returns the images that `train` scores. None of them is in `find_training_split(path)`.

    Raises:
        SlotsegError: If the validation split is invalid or empty.
    """
    splits = _require_splits(path)
    # Unlike `partition`, this raises if the validation split is invalid.
    splits.open(None)
    _, validation = splits.partition()
    if not validation.samples:
        raise SlotsegError(
            f"{path} has no validation split and under ten images or clips, so none was held out. "
            f"Add some, or score the training images with {format_option('split', 'train')}."
        )
    return validation


def find_labelled_splits(path: Path) -> tuple[Dataset, Dataset] | None:
    """Returns the training and validation images for `finetune`.

    Labels are scarce, so a data set with one split is returned whole, with no validation images.

    Returns:
        None if `path` is not an annotated data set.

    Raises:
        SlotsegError: If the annotations are invalid, or no single split is for training.
    """
    splits = _DeclaredSplits(path)
    if not splits.loaders:
        return None
    if len(splits.loaders) == 1:
        return splits.open(None), Dataset([])
    try:
        select_split(splits.loaders, "train", path)
    except NoSuchSplitError:
        raise SlotsegError(
            f"{path} has the splits {', '.join(splits.loaders)}, and no single one is for "
            "training. Pass the directory or annotation file of one."
        ) from None
    # Unlike `partition`, this raises if the validation split is invalid.
    with suppress(NoSuchSplitError):
        splits.open(None)
    return splits.partition()


def group_samples_by_path(image_directory: Path) -> dict[Path, list[Sample]]:
    """Returns the annotated frames of each file in a data set's default split.

    Args:
        image_directory: The data set's root, or its directory of images.

    Returns:
        The samples by resolved path. Empty if there are no annotations.
    """
    splits = _DeclaredSplits(image_directory)
    parent = image_directory.parent
    if not splits.loaders and any((parent / name).is_dir() for name in _ANNOTATION_DIRECTORIES):
        splits = _DeclaredSplits(parent)
    if not splits.loaders:
        return {}
    samples_by_path = defaultdict(list)
    for sample in splits.open(None).samples:
        samples_by_path[sample.path.resolve()].append(sample)
    return dict(samples_by_path)


def _require_splits(path: Path) -> _DeclaredSplits:
    splits = _DeclaredSplits(path)
    if not splits.loaders:
        raise SlotsegError(
            f"No annotations were found in {path}. Pass a directory with COCO JSON, one with "
            "images/ or videos/ beside masks/, or YOLO, VOC, MOVi, Super-CLEVR, PTR or CLEVRTex "
            "as published. Results of slotseg count only if you name their annotations.json."
        )
    return splits
