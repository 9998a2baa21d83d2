"""The state behind `slotseg review`: a job's results, overlaid with the stored edits."""

import copy
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from slotseg.core.errors import SlotsegError
from slotseg.core.progress import escape_unprintable
from slotseg.core.segmentation import BACKGROUND_LABEL, Prediction, Segmentation
from slotseg.core.types import Pixels
from slotseg.datasets.class_names import normalize_class_name
from slotseg.editing.annotation import USER_CONFIDENCE, ImageAnnotation
from slotseg.editing.class_table import ClassTable
from slotseg.editing.decisions import to_percentage
from slotseg.editing.operations import Edit, EditContext, EditResult, Prompter, SetDone, Undo
from slotseg.editing.store import (
    UNEDITED,
    EditedImage,
    Edits,
    EditStore,
    Section,
    StaleRevisionError,
)
from slotseg.io.cache import hash_value
from slotseg.pipeline.cache import CACHE_FILE
from slotseg.reporting.finished_job import FinishedJob
from slotseg.reporting.previews import Preview, describe_object, render_preview, trace_outlines
from slotseg.reporting.sampling import PERCENTAGE_BINS, select_class_images

PrompterFactory = Callable[[FinishedJob, int], Prompter]
"""Returns the job's model, applied to the image at an index."""


class UnknownImageError(SlotsegError):
    """An image index is outside the job."""


class TrainingImage(NamedTuple):
    """A done image, with the label map and the export class id of each object to train on."""

    pixels: Pixels
    labels: np.ndarray
    class_ids: dict[int, int]


class ReviewState:
    """A consistent view of a job and its edits. Its `build_*` methods return the page's JSON.

    Attributes:
        job: The model's results.
        classes: The classes of the results and of the edits.
        version: Changes whenever the job or the edits do.
    """

    def __init__(self, job: FinishedJob, store: EditStore, version: str) -> None:
        self.job = job
        self.version = version
        self._store = store
        self._edits: Edits = store.read_edits(set(job.image_keys))
        self.classes = ClassTable(job.index.class_names, self._edits)
        self._classes_digest = hash_value(list(job.index.class_names))[:8]

    def get_edited_image(self, image_index: int) -> EditedImage | None:
        """Returns the latest revision of the image at `image_index`, or None if it is unedited.

        Raises:
            UnknownImageError: The job has no such image.
        """
        self._require_image(image_index)
        return self._edits.images.get(self.job.image_keys[image_index])

    def get_revision_tag(self, image_index: int) -> str:
        """Returns a string that changes whenever the objects of the image at `image_index` do."""
        edited_image = self.get_edited_image(image_index)
        result_key = self.job.index.images[image_index].key[:12]
        revision = edited_image.revision if edited_image else UNEDITED
        return f"{result_key}-{self._classes_digest}-{revision}"

    def read_annotation(self, image_index: int) -> ImageAnnotation:
        """Returns the current masks and objects of the image at `image_index`."""
        if edited_image := self.get_edited_image(image_index):
            return self._store.read_annotation(edited_image.revision)
        return self.job.read_annotation(image_index)

    def read_pixels(self, image_index: int) -> Pixels:
        """Returns the image at `image_index`, of shape (height, width, 3)."""
        self._require_image(image_index)
        return self.job.read_pixels(image_index)

    def list_done_indices(self) -> list[int]:
        """Returns the images that are marked as done, with one index for copies of one image."""
        indices = {key: index for index, key in enumerate(self.job.image_keys)}
        return sorted(indices[key] for key, image in self._edits.images.items() if image.is_done)

    def iterate_training_images(self) -> Iterator[TrainingImage]:
        """Yields the done images, with the objects that the decisions include."""
        for image_index in self.list_done_indices():
            annotation = self.read_annotation(image_index)
            class_ids = self.classes.select_exported(annotation.objects)
            yield TrainingImage(self.job.read_pixels(image_index), annotation.labels, class_ids)

    def build_catalog(self) -> dict[str, Any]:
        """Returns the classes, the decisions, and a summary of every image."""
        index = self.job.index
        class_keys = list(self.classes.default_names)
        image_indices, class_rows, percentages = self._list_objects(class_keys)
        histograms = np.zeros((len(class_keys), PERCENTAGE_BINS), int)
        np.add.at(histograms, (class_rows, percentages), 1)
        max_percentages = np.full((len(class_keys), len(index.images)), -np.inf)
        np.maximum.at(max_percentages, (class_rows, image_indices), percentages)

        images = [self._summarize_image(position) for position in range(len(index.images))]
        for row, position in np.argwhere(max_percentages >= 0).tolist():
            percentage = int(max_percentages[row, position])
            images[position]["max_percentages"][class_keys[row]] = percentage
        classes = [
            {"key": key, "name": name, "histogram": histogram, "example_images": examples}
            for (key, name), histogram, examples in zip(
                self.classes.default_names.items(),
                histograms.tolist(),
                select_class_images(max_percentages),
                strict=True,
            )
        ]
        decisions = self._edits.decisions
        return {
            "version": self.version,
            "can_prompt": index.is_instance_model,
            "min_percentage": index.min_percentage,
            "classes": classes,
            "images": images,
            "decisions": {
                "thresholds": {"confidence": decisions.min_percentage},
                "names": decisions.names,
                "merges": decisions.merges,
                "dropped": dict.fromkeys(decisions.dropped, True),
                "rejected": {},
            },
        }

    def build_preview(self, image_index: int) -> Preview:
        """Returns the gallery's reduced view of the image at `image_index`."""
        annotation = self.read_annotation(image_index)
        preview = render_preview(self.job.read_pixels(image_index), _to_segmentation(annotation))
        for fields in preview["objects"]:
            info = annotation.objects[fields["id"]]
            fields["class_key"] = self.classes.resolve_key(info.class_key)
            fields["typicality"] = info.confidence
        return preview

    def build_view(self, image_index: int) -> dict[str, Any]:
        """Returns the viewer's full-size view of the image at `image_index`."""
        annotation = self.read_annotation(image_index)
        paths = trace_outlines(annotation.labels)
        height, width = annotation.labels.shape
        return self._summarize_image(image_index) | {
            "url": f"/api/images/{image_index}/pixels?content={self.job.image_keys[image_index]}",
            "width": width,
            "height": height,
            "objects": [
                describe_object(object_id, info.confidence)
                | {"class_key": self.classes.resolve_key(info.class_key), "path": paths[object_id]}
                for object_id, info in sorted(annotation.objects.items())
            ],
        }

    def _require_image(self, image_index: int) -> None:
        if not 0 <= image_index < len(self.job.image_keys):
            raise UnknownImageError(f"The job has no image {image_index}.")

    def _summarize_image(self, image_index: int) -> dict[str, Any]:
        edited_image = self.get_edited_image(image_index)
        return {
            "name": escape_unprintable(self.job.index.images[image_index].name),
            # The model's confidence, so that an edit does not reorder the gallery.
            "confidence": round(float(self.job.index.image_confidences[image_index]), 4),
            "max_percentages": {},
            "revision": self.get_revision_tag(image_index),
            "is_edited": edited_image is not None,
            "is_done": bool(edited_image and edited_image.is_done),
        }

    def _list_objects(self, class_keys: list[str]) -> np.ndarray:
        """Returns each object's image index, index in `class_keys` and confidence in percent.

        The shape is (3, objects).
        """
        index = self.job.index
        rows_by_key = {key: row for row, key in enumerate(class_keys)}
        model_rows = np.array([rows_by_key[key] for key in index.class_names])
        image_indices = np.repeat(np.arange(len(index.images)), np.diff(index.offsets))
        is_edited = np.array([key in self._edits.images for key in self.job.image_keys])
        model_objects = np.stack(
            [image_indices, model_rows[index.class_ids - 1], index.percentages]
        )
        edited_objects = [
            (
                position,
                rows_by_key[self.classes.resolve_key(info.class_key)],
                to_percentage(info.confidence),
            )
            for position in np.flatnonzero(is_edited).tolist()
            for info in self._edits.images[self.job.image_keys[position]].objects.values()
        ]
        edited_columns = np.array(edited_objects, int).reshape(-1, 3).T
        return np.hstack([model_objects[:, ~is_edited[image_indices]], edited_columns])


class ReviewSession:
    """Follows one output directory as jobs and edits change it. It is thread-safe.

    Args:
        directory: The output directory of `segment` or `discover`.
        create_prompter: Gives the edits access to the job's model.

    Raises:
        SlotsegError: The directory has no results, their inputs are missing, or its edits are
            corrupt.
    """

    def __init__(self, directory: Path, create_prompter: PrompterFactory) -> None:
        self._cache_path = directory / CACHE_FILE
        self._create_prompter = create_prompter
        self._store = EditStore(directory)
        self._state_lock = threading.Lock()
        self._edit_lock = threading.Lock()
        self._job_version = self._read_job_version()
        self._state = ReviewState(FinishedJob(directory), self._store, version="")

    def read_state(self) -> ReviewState:
        """Returns the current results and edits."""
        with self._state_lock:
            job, job_version = self._state.job, self._read_job_version()
            version = f"{job_version}-{self._store.read_version()}"
            if version != self._state.version:
                if job_version != self._job_version:
                    job = FinishedJob(job.directory)
                self._state = ReviewState(job, self._store, version)
                self._job_version = job_version
            return self._state

    def set_decision(self, section: Section, key: str, value: str | int | bool | None) -> None:
        """Stores one entry of the decisions, as `EditStore.set_decision` does.

        Raises:
            SlotsegError: `key` or `value` is not valid for `section`.
        """
        class_names = self.read_state().classes.default_names
        if section == "thresholds":
            is_valid = key == "confidence" and value in (None, *range(PERCENTAGE_BINS))
        elif section == "merges":
            is_valid = key in class_names and value in (None, *class_names)
        else:
            value_type = str if section == "names" else bool
            is_valid = key in class_names and (value is None or isinstance(value, value_type))
        if not is_valid:
            raise SlotsegError(f"{section}[{key!r}] cannot be {value!r}. Reload the page.")
        if section == "names" and value is not None:
            value = normalize_class_name(value, "the review")
        self._store.set_decision(section, key, value or None, class_names)

    def apply_edit(self, image_index: int, revision_tag: str, edit: Edit) -> EditResult:
        """Applies `edit` to the image at `image_index`, and stores the result.

        Raises:
            StaleRevisionError: The image is no longer at `revision_tag`.
            SlotsegError: The edit is invalid for this image.
        """
        with self._edit_lock:
            state = self.read_state()
            if revision_tag != state.get_revision_tag(image_index):
                raise StaleRevisionError
            image_key = state.job.image_keys[image_index]
            latest = state.get_edited_image(image_index) or EditedImage(UNEDITED, False, {})
            if isinstance(edit, Undo):
                if latest.revision == UNEDITED:
                    raise SlotsegError("This image has no edit to undo.")
                self._store.delete_revision(image_key, latest.revision)
                return EditResult([], "Undone.")

            annotation = state.read_annotation(image_index)
            # An edit may add a class, and other threads share `state.classes`.
            classes = copy.deepcopy(state.classes)
            if isinstance(edit, SetDone):
                is_done = edit.is_done
                result = EditResult([], f"Marked as {'done' if is_done else 'not done'}.")
            else:
                is_done = latest.is_done
                prompter = self._create_prompter(state.job, image_index)
                original = copy.deepcopy(annotation)
                result = edit.apply_to(EditContext(annotation, classes, prompter))
                # Undo would appear to do nothing on a revision that equals its predecessor.
                if annotation.objects == original.objects and np.array_equal(
                    annotation.labels, original.labels
                ):
                    return result
            self._store.add_revision(
                image_key, latest.revision, annotation, is_done, classes.default_names
            )
            return result

    def _read_job_version(self) -> str:
        if not self._cache_path.is_file():
            return "missing"
        status = self._cache_path.stat()
        return f"{status.st_mtime_ns}-{status.st_size}"


def _to_segmentation(annotation: ImageAnnotation) -> Segmentation:
    """Returns `annotation` as a result without classes or embeddings."""
    slot_labels = [BACKGROUND_LABEL, *sorted(annotation.objects)]
    confidences = [annotation.objects[label].confidence for label in slot_labels[1:]]
    prediction = Prediction(
        slot_map=np.searchsorted(slot_labels, annotation.labels),
        vectors=np.zeros((len(slot_labels), 1)),
        confidences=np.array([USER_CONFIDENCE, *confidences]),
        background=0,
    )
    slots = prediction.sort_slots_by_area().tolist()
    return prediction.to_segmentation("", {slot: slot_labels[slot] for slot in slots})
