"""The edits that the review page sends. Each validates its fields and changes one annotation."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, NamedTuple, Protocol

import numpy as np
from pydantic import BaseModel, Field

from slotseg.core.errors import SlotsegError
from slotseg.core.progress import format_count
from slotseg.core.segmentation import BACKGROUND_LABEL, Box, compute_box
from slotseg.datasets.class_names import UNNAMED_CLASS, normalize_class_name
from slotseg.editing.annotation import USER_CONFIDENCE, ImageAnnotation, Point, rasterize_stroke
from slotseg.editing.class_table import ClassTable
from slotseg.io.sources import subsample_indices

_MAX_COORDINATE = 1e6
_MAX_STROKE_POINTS = 20_000
_MAX_BRUSH_RADIUS = 1000
_MAX_EXAMPLES = 8
_DUPLICATE_IOU = 0.5
_MIN_FREE_FRACTION = 0.5

_Coordinate = Annotated[float, Field(ge=-_MAX_COORDINATE, le=_MAX_COORDINATE)]
_Stroke = Annotated[
    list[tuple[_Coordinate, _Coordinate]], Field(min_length=1, max_length=_MAX_STROKE_POINTS)
]


class Prompter(Protocol):
    """A model, applied to the image that is being edited. Masks have the image's shape."""

    def predict_mask(self, prompt: Point | Box) -> np.ndarray:
        """Returns the boolean mask of the object at a point or in a box."""

    def find_similar(self, boxes: Sequence[Box]) -> Iterable[np.ndarray]:
        """Yields the boolean mask of each object that resembles those in `boxes`."""


class EditContext(NamedTuple):
    """The image that an edit applies to.

    Attributes:
        annotation: Its masks and objects, which the edit modifies.
        classes: The job's classes, to which the edit may add one.
        prompter: The model.
    """

    annotation: ImageAnnotation
    classes: ClassTable
    prompter: Prompter

    def is_visible(self, object_id: int) -> bool:
        """Returns whether `object_id` is an object that the review's decisions include."""
        info = self.annotation.objects.get(object_id)
        return info is not None and self.classes.get_export_id(info) is not None

    def list_visible_ids(self, mask: np.ndarray) -> list[int]:
        """Returns the visible objects that overlap `mask`, of shape (height, width)."""
        return list(filter(self.is_visible, np.unique(self.annotation.labels[mask]).tolist()))

    def select_class_key(self, selected_ids: Sequence[int]) -> str:
        """Returns a new object's class: the selection's, or else the image's most frequent."""
        objects = self.annotation.objects
        candidate_ids = selected_ids or list(filter(self.is_visible, objects))
        if counts := Counter(objects[object_id].class_key for object_id in candidate_ids):
            return counts.most_common(1)[0][0]
        return self.classes.add_class(next(iter(self.classes.export_names), UNNAMED_CLASS))


class EditResult(NamedTuple):
    """The objects to select after an edit, and a sentence that describes it."""

    selected_ids: list[int]
    message: str


class MaskEdit(BaseModel):
    """An edit of one image."""

    object_ids: list[int] = Field(default_factory=list)
    """The selected objects."""

    def apply_to(self, context: EditContext) -> EditResult:
        """Modifies `context.annotation`.

        Raises:
            SlotsegError: A selected object does not exist, or the edit would change nothing.
        """
        for object_id in self.object_ids:
            if object_id not in context.annotation.objects:
                raise SlotsegError(f"This image has no object #{object_id}.")
        return self._modify_annotation(context)

    def _modify_annotation(self, context: EditContext) -> EditResult:
        raise NotImplementedError


class Add(MaskEdit):
    """Adds the object that the model predicts for a prompt."""

    type: Literal["add"]
    points: list[tuple[_Coordinate, _Coordinate]] = Field(min_length=1, max_length=2)
    """A point on the object, or two opposite corners of its box."""

    def _modify_annotation(self, context: EditContext) -> EditResult:
        height, width = context.annotation.labels.shape
        pixels = np.floor(self.points).clip(0, (width - 1, height - 1)).astype(int)
        left, top = pixels.min(0).tolist()
        right, bottom = (pixels.max(0) + 1).tolist()
        prompt = (left, top) if len(pixels) == 1 else (left, top, right - left, bottom - top)
        mask = context.prompter.predict_mask(prompt)
        if not mask.any():
            raise SlotsegError("The model finds no object there. Drag a box, or use the brush.")
        object_id = context.annotation.add_object(mask, context.select_class_key(self.object_ids))
        return EditResult([object_id], f"Added object #{object_id}.")


class FindSimilar(MaskEdit):
    """Selects the objects that resemble the selected ones, and adds those that lack a mask.

    Corrected objects keep their pixels.
    """

    type: Literal["find_similar"]
    object_ids: list[int] = Field(min_length=1)
    """The example objects."""

    def _modify_annotation(self, context: EditContext) -> EditResult:
        annotation = context.annotation
        class_key = context.select_class_key(self.object_ids)
        protected_ids = self.object_ids + [
            object_id
            for object_id, info in annotation.objects.items()
            if info.confidence >= USER_CONFIDENCE and context.is_visible(object_id)
        ]
        is_free = ~np.isin(annotation.labels, protected_ids)
        example_ids = [
            self.object_ids[i] for i in subsample_indices(len(self.object_ids), _MAX_EXAMPLES)
        ]
        boxes = [compute_box(annotation.labels == object_id) for object_id in example_ids]
        similar_ids, added_count = set(self.object_ids), 0
        for mask in context.prompter.find_similar(boxes):
            free_mask = mask & is_free
            if duplicate_id := _find_duplicate_id(mask, context):
                similar_ids.add(duplicate_id)
            elif free_mask.sum() > _MIN_FREE_FRACTION * mask.sum():
                similar_ids.add(annotation.add_object(free_mask, class_key))
                added_count += 1
        similar_ids &= annotation.objects.keys()
        added = format_count(added_count, "similar object")
        message = f"Added {added}, and selected {len(similar_ids)} in all."
        return EditResult(sorted(similar_ids), message)


class Brush(MaskEdit):
    """Extends the selected object that a stroke touches, or the one it starts on, or adds one."""

    type: Literal["brush"]
    points: _Stroke
    """The stroke's vertices."""
    radius: float = Field(ge=1, le=_MAX_BRUSH_RADIUS)
    """The stroke's radius in pixels."""

    def _modify_annotation(self, context: EditContext) -> EditResult:
        annotation = context.annotation
        stroke = rasterize_stroke(self.points, self.radius, annotation.labels.shape)
        if not stroke.any():
            raise SlotsegError("The stroke is outside the image.")
        start = rasterize_stroke(self.points[:1], 1, annotation.labels.shape)
        touched_ids = context.list_visible_ids(stroke)
        target_ids = [object_id for object_id in self.object_ids if object_id in touched_ids]
        target_ids += context.list_visible_ids(start)
        if target_ids:
            annotation.paint_mask(stroke, target_ids[0])
            return EditResult(target_ids[:1], f"Extended object #{target_ids[0]}.")
        object_id = annotation.add_object(stroke, context.select_class_key(self.object_ids))
        return EditResult([object_id], f"Added object #{object_id}.")


class Erase(MaskEdit):
    """Turns the pixels under a stroke into background."""

    type: Literal["erase"]
    points: _Stroke
    """The stroke's vertices."""
    radius: float = Field(ge=1, le=_MAX_BRUSH_RADIUS)
    """The stroke's radius in pixels."""

    def _modify_annotation(self, context: EditContext) -> EditResult:
        stroke = rasterize_stroke(self.points, self.radius, context.annotation.labels.shape)
        touched_ids = context.list_visible_ids(stroke)
        if not touched_ids:
            raise SlotsegError("The stroke touches no object.")
        context.annotation.paint_mask(stroke, BACKGROUND_LABEL)
        return EditResult(
            self.object_ids, f"Erased from {format_count(len(touched_ids), 'object')}."
        )


class Split(MaskEdit):
    """Splits every object that a stroke cuts through."""

    type: Literal["split"]
    points: _Stroke
    """The stroke's vertices."""

    def _modify_annotation(self, context: EditContext) -> EditResult:
        stroke = rasterize_stroke(self.points, 1, context.annotation.labels.shape)
        piece_ids = []
        for object_id in context.list_visible_ids(stroke):
            piece_ids += context.annotation.split_object(object_id, self.points)
        if not piece_ids:
            raise SlotsegError("The stroke must cross an object from one side to the other.")
        return EditResult(piece_ids, f"Split into {len(piece_ids)} objects.")


class Merge(MaskEdit):
    """Merges the selected objects into the largest of them."""

    type: Literal["merge"]
    object_ids: list[int] = Field(min_length=2)
    """The objects to merge."""

    def _modify_annotation(self, context: EditContext) -> EditResult:
        object_id = context.annotation.merge_objects(self.object_ids)
        return EditResult([object_id], f"Merged {len(self.object_ids)} objects.")


class Delete(MaskEdit):
    """Deletes the selected objects."""

    type: Literal["delete"]
    object_ids: list[int] = Field(min_length=1)
    """The objects to delete."""

    def _modify_annotation(self, context: EditContext) -> EditResult:
        context.annotation.delete_objects(self.object_ids)
        return EditResult([], f"Deleted {format_count(len(self.object_ids), 'object')}.")


class SetClass(MaskEdit):
    """Assigns a class to the selected objects."""

    type: Literal["set_class"]
    object_ids: list[int] = Field(min_length=1)
    """The objects to reclassify."""
    class_name: str
    """The final name of an existing class, or the name of a new one."""

    def _modify_annotation(self, context: EditContext) -> EditResult:
        name = normalize_class_name(self.class_name, "the edit")
        context.annotation.set_class(self.object_ids, context.classes.add_class(name))
        objects = format_count(len(self.object_ids), "object")
        return EditResult(self.object_ids, f"Assigned {objects} to {name}.")


class SetDone(BaseModel):
    """Marks an image as fully corrected, which fixes its current masks and adds it to training."""

    type: Literal["set_done"]
    is_done: bool
    """The new state."""


class Undo(BaseModel):
    """Reverts an image's latest edit."""

    type: Literal["undo"]


Edit = Annotated[
    Add | FindSimilar | Brush | Erase | Split | Merge | Delete | SetClass | SetDone | Undo,
    Field(discriminator="type"),
]


def _find_duplicate_id(mask: np.ndarray, context: EditContext) -> int | None:
    for object_id in context.list_visible_ids(mask):
        other_mask = context.annotation.labels == object_id
        if (mask & other_mask).sum() > _DUPLICATE_IOU * (mask | other_mask).sum():
            return object_id
    return None
