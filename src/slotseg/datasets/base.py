"""The types that every reader returns."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from pycocotools import mask as coco_mask

from slotseg.core.errors import SlotsegError
from slotseg.core.types import IGNORED, Labels, Pixels
from slotseg.datasets.class_names import UNNAMED_CLASS
from slotseg.io.images import read_image
from slotseg.io.sources import subsample_indices

MAX_DETECTIONS = 100
"""How many masks of an image pycocotools scores by default."""

Annotation = dict[str, Any]
"""A pycocotools annotation: an RLE as `segmentation`, with `area` and `iscrowd`."""


class LabelledObject(NamedTuple):
    """One annotated object."""

    name: str
    """The class name."""
    box: Sequence[float]
    """Left, top, width and height in pixels."""
    rle: Any = None
    """The mask as a pycocotools RLE, or None for a box-only annotation."""
    is_crowd: bool = False

    @classmethod
    def from_rle(cls, name: str, rle: Any, is_crowd: bool = False) -> Self:
        """Returns an object whose box is the bounding box of `rle`."""
        return cls(name, coco_mask.toBbox(rle).tolist(), rle, is_crowd)


class Sample(NamedTuple):
    """One image or frame, with functions that decode it and its ground truth."""

    name: str
    read_image: Callable[[], Pixels]
    read_ground_truth: Callable[[], Labels]
    """Returns a label map: 0 is the background, and `IGNORED` marks unscored pixels."""
    path: Path
    """The file that holds the image."""
    clip: str | None = None
    """The clip's name. Its frames are consecutive samples."""
    read_annotations: Callable[[], list[Annotation]] | None = None
    """Returns the instances, where a label map would lose crowds, boxes or declared areas."""
    id: int | str | None = None
    """The COCO image id."""
    read_objects: Callable[[], list[LabelledObject]] | None = None
    """Returns the objects with their classes (COCO and YOLO only)."""
    read_box_mask: Callable[[], np.ndarray] | None = None
    """Returns the pixels inside box-only annotations, if the image has any."""
    is_annotated: bool = True
    """False if the image has no label file. An annotated image without objects is a negative."""

    @classmethod
    def from_file(cls, path: Path, root: Path, read_ground_truth: Callable[[], Labels]) -> Self:
        """Returns the sample of the image file `path`, named relative to `root`."""
        name = path.relative_to(root).as_posix()
        return cls(name, partial(read_image, path), read_ground_truth, path)

    @property
    def group(self) -> Hashable:
        """Equal for samples that must stay in one split: the frames of a clip or a stack."""
        return self.path, self.clip

    def read_checked_ground_truth(self, image_shape: tuple[int, ...]) -> Labels:
        """Returns the label map.

        Raises:
            SlotsegError: If its size differs from `image_shape`, the shape of the upright image.
        """
        ground_truth = self.read_ground_truth()
        check_annotation_size(self.name, ground_truth.shape, image_shape)
        return ground_truth

    def list_objects(self) -> list[LabelledObject]:
        """Returns the annotated objects. Those of a label map all have one class."""
        if self.read_objects:
            return self.read_objects()
        labels = self.read_ground_truth()
        objects = []
        for label in np.unique(labels[labels != 0]).tolist():
            rle = coco_mask.encode(np.asfortranarray(labels == label))
            objects.append(LabelledObject.from_rle(UNNAMED_CLASS, rle, is_crowd=label == IGNORED))
        return objects

    def list_checked_objects(self, image_shape: tuple[int, ...]) -> list[LabelledObject]:
        """Returns the annotated objects.

        Raises:
            SlotsegError: If a mask's size differs from `image_shape`.
        """
        objects = self.list_objects()
        for labelled_object in objects:
            if labelled_object.rle:
                check_annotation_size(self.name, labelled_object.rle["size"], image_shape)
        return objects


class Dataset(NamedTuple):
    """One split of an annotated data set."""

    samples: list[Sample]
    protocol: str = "dinosaur"
    """The name of its default scoring protocol."""
    questions: Path | None = None
    unlabelled: Sequence[Sample] = ()
    """Images without a mask, which are trained on and never scored."""
    read_classes: Callable[[], list[str]] = list
    """Returns the declared class names, ordered by id."""
    has_track_ids: bool = True
    """Whether an object keeps its label through the frames of a clip."""
    no_masks_reason: str | None = None
    """Why masks cannot be scored, if the annotations are boxes only."""
    max_detections: int = MAX_DETECTIONS
    """How many masks of each image the coco protocol scores."""

    def subsample(self, count: int) -> Self:
        """Returns a copy with at most `count` evenly spaced samples."""
        indices = subsample_indices(len(self.samples), count)
        return self._replace(samples=[self.samples[index] for index in indices])

    def slice_groups(self, selection: slice) -> Self:
        """Returns a copy with the images, or whole clips and stacks, that `selection` indexes."""
        groups = set(list(dict.fromkeys(sample.group for sample in self.samples))[selection])
        return self._replace(samples=[sample for sample in self.samples if sample.group in groups])


DatasetLoaders = dict[str, Callable[[], Dataset]]
"""A function that loads each split. Empty if a reader does not recognise the layout."""


def check_annotation_size(name: str, size: Sequence[int], image_shape: Sequence[int]) -> None:
    """Checks an annotation's (height, width) against the shape of the upright image `name`.

    Raises:
        SlotsegError: If they differ.
    """
    if tuple(size) != tuple(image_shape[:2]):
        raise SlotsegError(
            f"{name} is {image_shape[1]}x{image_shape[0]} when upright, but its annotation is "
            f"{size[1]}x{size[0]}. Export both at the same size and rotation."
        )


def find_numbered_images(root: Path, prefix: str) -> dict[int, Path]:
    """Finds the PNGs named `prefix` plus six digits, up to two directories below `root`.

    Returns:
        The paths by number, in ascending order.

    Raises:
        SlotsegError: If two files have the same number.
    """
    pattern = f"{prefix}{'[0-9]' * 6}.png"
    paths: dict[int, Path] = {}
    for depth in range(3):
        for path in root.glob("*/" * depth + pattern):
            # Masks are named after their images.
            if "masks" in path.relative_to(root).parts:
                continue
            first_path = paths.setdefault(int(path.stem[-6:]), path)
            if first_path != path:
                raise SlotsegError(
                    f"{first_path} and {path} have the same number. Pass one set's directory."
                )
    return dict(sorted(paths.items()))
