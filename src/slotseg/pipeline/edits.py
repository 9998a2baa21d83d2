"""Applies an output directory's stored edits to a job's results, before they are exported."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np

from slotseg.core.progress import format_count, log_message
from slotseg.core.segmentation import BACKGROUND_LABEL, Prediction, Segmentation, crop_to_box
from slotseg.editing.annotation import ImageAnnotation, ObjectInfo
from slotseg.editing.class_table import ClassTable
from slotseg.editing.store import Edits, EditStore, get_image_key
from slotseg.io.cache import hash_array, hash_value
from slotseg.io.sources import Clip
from slotseg.pipeline.export import JobOutput
from slotseg.pipeline.infer import Inference
from slotseg.pipeline.plan import WorkItem, group_by_clip
from slotseg.pipeline.records import encode_record
from slotseg.postprocess.class_assignment import ClassAssignment, ClusterModel
from slotseg.postprocess.classifier import get_class_key

_MIN_TRACK_IOU = 0.5


class EditedClasses(NamedTuple):
    """The `ClassModel` of edited results: the final classes, with their mean embeddings."""

    names: list[str]
    class_keys: list[str]
    centroids: np.ndarray

    def predict_ids(self, embeddings: np.ndarray) -> np.ndarray:
        """Returns the nearest centroid's id for each of `embeddings`, of shape (objects, dim)."""
        return ClusterModel(self.centroids, np.zeros(0)).predict_ids(embeddings)


def apply_edits(output: JobOutput, store: EditStore, inference: Inference) -> JobOutput:
    """Returns `output` with the edits in `store` applied, or `output` itself if there are none.

    A changed result is cached under a new key, so the model's own result stays in the cache.
    Edited results have no proposals.

    Args:
        output: The model's results.
        store: The edits.
        inference: Reloads the pixels of edited images, which their measurements need.

    Raises:
        SlotsegError: The store is corrupt.
    """
    if not store.path.exists():
        return output
    edits = store.read_edits({get_image_key(item.digest, item.frame) for item in output.items})
    if not edits.images and not any(edits.decisions):
        return output
    log_message(
        f"Applying {store.path}: the class decisions, and the masks of "
        f"{format_count(len(edits.images), 'image')}."
    )
    return _EditApplier(output, store, edits, inference).build_output()


class _EditApplier:
    def __init__(
        self, output: JobOutput, store: EditStore, edits: Edits, inference: Inference
    ) -> None:
        self._output = output
        self._cache = output.cache
        self._store = store
        self._edits = edits
        self._inference = inference
        class_model = output.classes.class_model
        self._model_keys = class_model.class_keys
        self._table = ClassTable(dict(zip(self._model_keys, class_model.names, strict=True)), edits)
        self._unused_track_ids: dict[Clip, Iterator[int]] = {}

    def build_output(self) -> JobOutput:
        image_indices = {item.position: index for index, item in enumerate(self._output.items)}
        plan: list[WorkItem] = []
        class_ids = []
        # The keys of overlay videos assume that a frame's key covers all earlier frames.
        last_changed_keys: dict[Clip, str] = {}
        for item in self._output.plan:
            parent_key = last_changed_keys.get(item.clip) if item.clip else None
            if item.position in image_indices:
                key, image_class_ids = self._edit_result(image_indices[item.position], parent_key)
                class_ids.append(image_class_ids)
            else:
                key = hash_value([item.key, parent_key]) if parent_key else item.key
            if item.clip and key != item.key:
                last_changed_keys[item.clip] = key
            plan.append(item._replace(key=key))
        items = [plan[position] for position in image_indices]
        return JobOutput(plan, items, self._cache, self._build_assignment(items, class_ids))

    def _edit_result(self, image_index: int, parent_key: str | None) -> tuple[str, list[int]]:
        """Caches an image's edited result, and returns its key and its objects' class ids."""
        item = self._output.items[image_index]
        edited_image = self._edits.images.get(get_image_key(item.digest, item.frame))
        if edited_image:
            annotation = self._store.read_annotation(edited_image.revision)
            return self._replace_result(item, annotation, parent_key)

        record = self._cache.read_record(item)
        segments = record.read_objects()
        model_ids = self._output.classes.get_image_class_ids(image_index)
        class_ids = self._table.select_exported(
            {
                segment.id: ObjectInfo(self._model_keys[model_id - 1], segment.confidence)
                for segment, model_id in zip(segments, model_ids, strict=True)
            }
        )
        key = item.key
        if parent_key or len(class_ids) < len(segments) or len(record.proposal_vectors):
            key = hash_value([item.key, parent_key, list(class_ids)])
        if key not in self._cache:
            result = record.to_segmentation(item.name).select_objects(class_ids)
            self._cache[key] = encode_record(replace(result, frame=item.frame_in_file), True)
        return key, list(class_ids.values())

    def _replace_result(
        self, item: WorkItem, annotation: ImageAnnotation, parent_key: str | None
    ) -> tuple[str, list[int]]:
        class_ids = self._table.select_exported(annotation.objects)
        model_result = self._cache.read_record(item).to_segmentation(item.name)
        object_ids = sorted(class_ids)
        slot_lookup = np.zeros(max(annotation.objects, default=0) + 1, np.int32)
        slot_lookup[object_ids] = np.arange(1, len(object_ids) + 1)
        slot_map = slot_lookup[annotation.labels]
        matches = _match_slots(slot_map, len(object_ids) + 1, model_result)
        labels = self._assign_labels(item, object_ids, matches)
        confidences = [annotation.objects[object_id].confidence for object_id in object_ids]
        key = hash_value([item.key, parent_key, hash_array(slot_map), labels, confidences])
        if key not in self._cache:
            prediction = Prediction(slot_map, matches.embeddings, np.array([1, *confidences]), 0)
            slot_labels = [BACKGROUND_LABEL, *labels]
            result = prediction.to_segmentation(
                item.name,
                {slot: slot_labels[slot] for slot in prediction.sort_slots_by_area().tolist()},
                moved_ids={segment.id for segment in model_result.objects if segment.has_moved},
            )
            self._cache[key] = encode_record(self._inference.attach_provenance(item, result), True)
        labeled_ids = sorted(zip(labels, object_ids, strict=True))
        return key, [class_ids[object_id] for _, object_id in labeled_ids]

    def _assign_labels(
        self, item: WorkItem, object_ids: list[int], matches: "_Matches"
    ) -> list[int]:
        """Returns the objects' exported ids. In a clip, each joins a track or starts a new one."""
        if item.clip is None:
            return object_ids
        if item.clip not in self._unused_track_ids:
            records = map(self._cache.read_record, group_by_clip(self._output.items)[item.clip])
            max_id = max(segment.id for record in records for segment in record.read_segments())
            self._unused_track_ids[item.clip] = count(max_id + 1)
        unused_ids = self._unused_track_ids[item.clip]
        return [
            model_id if iou > _MIN_TRACK_IOU else next(unused_ids)
            for model_id, iou in zip(matches.model_ids[1:], matches.ious[1:], strict=True)
        ]

    def _build_assignment(
        self, items: list[WorkItem], class_ids: list[list[int]]
    ) -> ClassAssignment:
        names = list(self._table.export_names)
        embedding_dim = self._cache.read_record(items[0]).vectors.shape[1]
        sums = np.zeros((len(names), embedding_dim), np.float32)
        for item, image_class_ids in zip(items, class_ids, strict=True):
            segments = self._cache.read_record(item).read_objects()
            for segment, class_id in zip(segments, image_class_ids, strict=True):
                sums[class_id - 1] += segment.vector
        centroids = sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-8)
        return ClassAssignment(
            np.array([class_id for image_ids in class_ids for class_id in image_ids], np.uint8),
            np.cumsum([0, *map(len, class_ids)]),
            EditedClasses(names, [get_class_key(name) for name in names], centroids),
        )


class _Matches(NamedTuple):
    """For each slot of an edited image, the model's segment with the highest IoU.

    An object that overlaps none of the model's objects has id 0, IoU 0 and a zero embedding.
    """

    model_ids: list[int]
    ious: list[float]
    embeddings: np.ndarray


def _match_slots(slot_map: np.ndarray, slot_count: int, model_result: Segmentation) -> _Matches:
    slot_areas = np.bincount(slot_map.ravel(), minlength=slot_count)
    model_ids = np.zeros(slot_count, int)
    best_ious = np.zeros(slot_count)
    embeddings = np.zeros((slot_count, len(model_result.segments[0].vector)), np.float32)
    for segment in model_result.segments:
        if segment.background:
            embeddings[0] = segment.vector
            continue
        slots = crop_to_box(slot_map, segment.box)[model_result.crop_mask(segment)]
        intersections = np.bincount(slots, minlength=slot_count)
        ious = intersections / (slot_areas + segment.area - intersections)
        is_better = ious > best_ious
        is_better[0] = False
        model_ids[is_better] = segment.id
        best_ious[is_better] = ious[is_better]
        embeddings[is_better] = segment.vector
    return _Matches(model_ids.tolist(), best_ious.tolist(), embeddings)
