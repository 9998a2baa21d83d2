"""The result types: a model's `Prediction` for one image, and the public `Segmentation`."""

import io
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from slotseg.core.drawing import downscale_image, draw_overlay
from slotseg.core.errors import SlotsegError
from slotseg.core.extras import import_extra
from slotseg.core.measurements import (
    PHYSICAL_COLUMNS,
    SHAPE_COLUMNS,
    Intensity,
    PixelSize,
    format_intensity,
    list_intensity_columns,
    measure_shape,
)
from slotseg.core.progress import format_count
from slotseg.core.regions import Window, count_label_pixels, find_windows, map_labels
from slotseg.core.types import Labels, Pixels

BACKGROUND_LABEL = 0
_BASE_COLUMNS = (
    "file",
    "frame",
    "time",
    "id",
    "class",
    "class_id",
    "score",
    "left",
    "top",
    "width",
    "height",
    "area",
    "x",
    "y",
    "diameter",
)
_NOTEBOOK_IMAGE_SIZE = 800

Box = tuple[int, int, int, int]
"""Left, top, width and height in pixels."""


def list_table_columns(channel_count: int) -> list[str]:
    """Returns the keys of `Segmentation.table`'s rows, for an image of `channel_count` channels."""
    measurements = [*SHAPE_COLUMNS, *PHYSICAL_COLUMNS, *list_intensity_columns(channel_count)]
    return [*_BASE_COLUMNS, "touches_border", *measurements]


def crop_to_box(array: np.ndarray, box: Box) -> np.ndarray:
    """Returns the view of `array`, of shape (height, width, ...), that lies inside `box`."""
    left, top, width, height = box
    return array[top : top + height, left : left + width]


def compute_box(mask: np.ndarray) -> Box:
    """Returns the bounding box of a non-empty boolean `mask` of shape (height, width)."""
    top, bottom = np.flatnonzero(mask.any(1))[[0, -1]].tolist()
    left, right = np.flatnonzero(mask.any(0))[[0, -1]].tolist()
    return left, top, right + 1 - left, bottom + 1 - top


class Segment(NamedTuple):
    """One object of a `Segmentation`, or its background.

    Attributes:
        id: The segment's value in the label map. The background has 0.
        area: The number of pixels.
        box: Left, top, width and height in pixels.
        confidence: From 0 to 1. For the shipped model, it approximates the probability that the
            mask is correct.
        background: Whether the segment is the background.
        vector: The unit embedding, of shape (dim,).
        kind: The class or cluster id, from 1. None for the background.
        name: The name of that class or cluster.
        has_moved: In a clip, whether the object has left its first position in the scene.
        intensity: The mean and the sum of an object's original values, for each channel.
    """

    id: int
    area: int
    box: Box
    confidence: float
    background: bool
    vector: np.ndarray
    kind: int | None = None
    name: str | None = None
    has_moved: bool = False
    intensity: Intensity | None = None

    def __repr__(self) -> str:
        name = "background" if self.background else repr(self.name)
        return f"Segment(id={self.id}, {name}, box={self.box}, confidence={self.confidence:.2f})"


def attach_classes(
    segments: Iterable[Segment], classes: Iterable[tuple[int, str]]
) -> list[Segment]:
    """Returns `segments` with `kind` and `name` set.

    Args:
        segments: The segments of one image, with or without the background.
        classes: The class id and name of each object, in order. Objects beyond its end are
            returned unchanged.
    """
    remaining = iter(classes)
    classified = []
    for segment in segments:
        if not segment.background and (object_class := next(remaining, None)):
            segment = segment._replace(kind=object_class[0], name=object_class[1])
        classified.append(segment)
    return classified


class Proposal(NamedTuple):
    """An object hypothesis that may overlap others, and is therefore not in the label map.

    Attributes:
        box: Left, top, width and height in pixels.
        mask: Booleans of shape (box height, box width).
        confidence: From 0 to 1.
        vector: The unit embedding, of shape (dim,).
    """

    box: Box
    mask: np.ndarray
    confidence: float
    vector: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Segmentation:
    """The objects of one image.

    Attributes:
        name: The image's path below the input directory. A frame has its index as the last part.
        labels: The segment id of each pixel, of shape (height, width). 0 is the background.
            Objects count from 1 by descending area; in a clip, they have their track ids.
        segments: The segments in id order, so the background is first if any of it is visible.
        load_image: Returns the image as uint8 of shape (height, width, 3).
        path: The file that the image was read from.
        frame: The image's index within that file, if the file has several frames.
        time: Seconds since the first frame, if the file has timestamps.
        tracked: Whether the ids are track ids.
        proposals: Overlapping hypotheses, which only a low confidence threshold gives.
        pixel_size: The physical size of a pixel, from the file or from the `pixel_size` option.
    """

    name: str
    labels: Labels
    segments: list[Segment]
    load_image: Callable[[], Pixels] | None = None
    path: Path | None = None
    frame: int | None = None
    time: float | None = None
    tracked: bool = False
    proposals: Sequence[Proposal] = ()
    pixel_size: PixelSize | None = None

    @property
    def ids(self) -> list[int]:
        """The id of each of `segments`."""
        return [segment.id for segment in self.segments]

    @property
    def objects(self) -> list[Segment]:
        """The segments other than the background."""
        return [segment for segment in self.segments if not segment.background]

    @property
    def background(self) -> int:
        """The id of the background, which is 0."""
        return BACKGROUND_LABEL

    @property
    def object_labels(self) -> Labels:
        """A copy of `labels`."""
        return self.labels.copy()

    @property
    def masks(self) -> np.ndarray:
        """Booleans of shape (segments, height, width), in the order of `segments`."""
        return self.labels == np.array(self.ids)[:, None, None]

    def crop_mask(self, segment: Segment) -> np.ndarray:
        """Returns the boolean mask of `segment`, of shape (box height, box width)."""
        return crop_to_box(self.labels, segment.box) == segment.id

    def select_objects(self, ids: Container[int]) -> Self:
        """Returns a copy without proposals, in which objects outside `ids` become background."""
        kept = [segment for segment in self.objects if segment.id in ids]
        if len(kept) == len(self.objects):
            return replace(self, proposals=())
        labels = np.zeros_like(self.labels)
        for segment in kept:
            crop_to_box(labels, segment.box)[self.crop_mask(segment)] = segment.id
        # This is the background, or the first removed object if no background was visible.
        template = next(
            segment for segment in self.segments if segment.background or segment.id not in ids
        )
        background = Segment(
            id=BACKGROUND_LABEL,
            area=labels.size - sum(segment.area for segment in kept),
            box=compute_box(labels == BACKGROUND_LABEL),
            confidence=template.confidence,
            background=True,
            vector=template.vector,
        )
        return replace(self, labels=labels, segments=[background, *kept], proposals=())

    def plot(self) -> Image.Image:
        """Returns the image with each object tinted and outlined.

        Raises:
            SlotsegError: If the input file has changed since it was segmented.
        """
        pixels = self.load_image() if self.load_image else None
        if pixels is None or pixels.shape[:2] != self.labels.shape:
            raise SlotsegError(f"{self.name} has changed since it was segmented. Segment it again.")
        return draw_overlay(pixels, self.labels)

    def table(self) -> list[dict[str, Any]]:
        """Returns one row of `objects.csv` for each object, as `pandas.DataFrame` accepts them."""
        return [self._measure_object(segment) for segment in self.objects]

    def to_supervision(self) -> Any:
        """Returns the objects as `supervision.Detections`, whose class ids count from 0.

        Raises:
            SlotsegError: If the `supervision` extra is not installed.
        """
        objects = self.objects
        ids = np.array([segment.id for segment in objects], int)
        boxes = np.array([segment.box for segment in objects], np.float32).reshape(-1, 2, 2)
        return import_extra("supervision", "supervision").Detections(
            xyxy=boxes.cumsum(1).reshape(-1, 4),
            mask=self.labels == ids[:, None, None],
            confidence=np.array([segment.confidence for segment in objects], np.float32),
            class_id=np.array([(segment.kind or 1) - 1 for segment in objects], int),
            tracker_id=ids if self.tracked else None,
            data={"class_name": np.array([segment.name for segment in objects], str)},
        )

    def _measure_object(self, segment: Segment) -> dict[str, Any]:
        left, top, width, height = segment.box
        mask = self.crop_mask(segment)
        image_height, image_width = self.labels.shape
        margins = left, top, image_width - left - width, image_height - top - height
        return {
            "file": self.name,
            "frame": self.frame,
            "time": self.time,
            "id": segment.id,
            "class": segment.name,
            "class_id": segment.kind,
            "score": segment.confidence,
            "left": left,
            "top": top,
            "width": width,
            "height": height,
            "area": segment.area,
            "x": left + float(np.average(np.arange(width), weights=mask.sum(0))) + 0.5,
            "y": top + float(np.average(np.arange(height), weights=mask.sum(1))) + 0.5,
            "diameter": 2 * math.sqrt(segment.area / math.pi),
            "touches_border": int(min(margins) == 0),
            **measure_shape(mask, self.pixel_size),
            **format_intensity(segment.intensity),
        }

    def __repr__(self) -> str:
        height, width = self.labels.shape
        objects = format_count(len(self.objects), "object")
        return f"<Segmentation {self.name!r}: {objects}, {width}x{height}>"

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        downscale_image(self.plot(), _NOTEBOOK_IMAGE_SIZE).save(buffer, "PNG")
        return buffer.getvalue()


class Prediction(NamedTuple):
    """The slots of one image, as every method returns them.

    Attributes:
        slot_map: The slot index of each pixel, of shape (height, width).
        vectors: Unit embeddings of shape (slots, dim).
        confidences: Shape (slots,), from 0 to 1.
        background: The index of the background slot. None if the model does not predict one.
        proposals: Hypotheses that overlap the slots.
    """

    slot_map: Labels
    vectors: np.ndarray
    confidences: np.ndarray
    background: int | None = None
    proposals: Sequence[Proposal] = ()

    def compute_areas(self) -> np.ndarray:
        """Returns the pixel count of each slot, of shape (slots,)."""
        return count_label_pixels(self.slot_map, len(self.vectors))

    def sort_slots_by_area(self) -> np.ndarray:
        """Returns the indices of the non-empty slots, by descending area."""
        areas = self.compute_areas()
        return np.argsort(-areas, kind="stable")[: np.count_nonzero(areas)]

    def list_object_slots(self) -> list[int]:
        """Returns the indices of the non-empty slots other than the background, ascending."""
        slots = np.flatnonzero(self.compute_areas()).tolist()
        return [slot for slot in slots if slot != self.background]

    def list_border_slots(self) -> np.ndarray:
        """Returns the slot of each pixel along the image's four sides."""
        slot_map = self.slot_map
        return np.concatenate([slot_map[0], slot_map[-1], slot_map[:, 0], slot_map[:, -1]])

    def resolve_background(self) -> Self:
        """Returns the prediction with `background` set.

        If the model predicts none, it is the slot that covers most of the image border.
        """
        if self.background is not None:
            return self
        return self._replace(background=int(np.bincount(self.list_border_slots()).argmax()))

    def assign_labels(self) -> dict[int, int]:
        """Maps each non-empty slot to its segment id.

        The slot of `resolve_background` gets 0, and the others count from 1 by descending area.
        """
        background = self.resolve_background().background
        slots = self.sort_slots_by_area().tolist()
        object_slots = [slot for slot in slots if slot != background]
        labels = {slot: label for label, slot in enumerate(object_slots, 1)}
        return {slot: labels.get(slot, BACKGROUND_LABEL) for slot in slots}

    def to_segmentation(
        self,
        name: str,
        track_ids: Mapping[int, int] | None = None,
        moved_ids: Container[int] = (),
    ) -> Segmentation:
        """Converts slots to segments, which have no class yet.

        Args:
            name: The image's name.
            track_ids: The track id of each non-empty slot. The `background` slot gets 0 in any
                case. By default, the ids are those of `assign_labels`.
            moved_ids: The ids of the tracks that have moved.
        """
        slot_labels = dict(track_ids or self.assign_labels())
        if self.background in slot_labels:
            slot_labels[self.background] = BACKGROUND_LABEL
        lookup = np.zeros(len(self.vectors), np.min_scalar_type(max(slot_labels.values())))
        lookup[list(slot_labels)] = list(slot_labels.values())
        windows, areas = find_windows(self.slot_map), self.compute_areas()
        segments = []
        for slot, label in sorted(slot_labels.items(), key=lambda item: item[1]):
            segment = Segment(
                id=label,
                area=int(areas[slot]),
                box=_convert_to_box(windows[slot]),
                confidence=float(self.confidences[slot]),
                background=label == BACKGROUND_LABEL,
                vector=self.vectors[slot],
                has_moved=label in moved_ids,
            )
            segments.append(segment)
        labels = map_labels(self.slot_map, lookup)
        return Segmentation(name, labels, segments, proposals=self.proposals)


def _convert_to_box(window: Window) -> Box:
    rows, columns = window
    return columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start
