"""Reads the review.json that report.html saves, together with the results that it refers to."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from slotseg.core.errors import SlotsegError
from slotseg.core.files import compute_file_digest, read_json
from slotseg.core.progress import format_count, log_message
from slotseg.core.record_log import RecordLog
from slotseg.editing.decisions import Decisions, to_percentage
from slotseg.editing.store import get_image_key
from slotseg.exporters.layout import ANNOTATIONS, VECTORS
from slotseg.io.cache import hash_value
from slotseg.methods.leakage import hash_image
from slotseg.methods.model_digest import compute_model_digest
from slotseg.pipeline.cache import CACHE_FILE
from slotseg.pipeline.job_index import IndexedImage, open_cache_file, read_job_index
from slotseg.pipeline.plan import WorkItem
from slotseg.pipeline.renderer import Product
from slotseg.postprocess.classifier import ClassExamples
from slotseg.pretrained import DEFAULT_MODEL, PRETRAINED_DIRECTORY
from slotseg.runs.run import Run

_CONFIDENCE_KEY = "grouping.confidence"
_OBJECT_KEY_LENGTH = 12
# Release 0.1 stored the same weights under other tensor names.
_VERSION_1_SHIPPED_DIGEST = "162dfda9410a05b904c93eb7ea6ad182"


class Review(NamedTuple):
    """What `finetune` learns from a review.

    Attributes:
        digest: Changes with the examples and the decisions, but not with any path.
        model_digest: The digest of the model that gave the results.
        run: That model, if the results record where it is and it is still there.
        settings: The options that gave the results, with the review's confidence threshold.
        new_names: Each exported class's new name, or None if it was dropped.
        examples: The kept objects, and the rejected and dropped ones as negative examples.
        image_digests: The `hash_image` digest of each image that has an example.
    """

    digest: str
    model_digest: str
    run: Run | None
    settings: dict[str, Any]
    new_names: dict[str, str | None]
    examples: ClassExamples
    image_digests: list[str]


class _PixelDigestProduct(Product):
    def get_key(self, item: WorkItem | IndexedImage) -> str:
        """Returns a key that depends on the input alone, and so holds for edited results too."""
        return f"{self.name}:{get_image_key(item.digest, item.frame)}"


PIXEL_DIGEST = _PixelDigestProduct("pixel-digest", lambda pixels, _: hash_image(pixels).encode())
"""The digest by which `eval` leaves out an image that a review has trained on."""


class _Results(NamedTuple):
    """The results that a review refers to, and its decisions in their terms."""

    directory: Path
    coco: dict[str, Any]
    run: Run
    class_keys: list[str]
    decisions: Decisions
    rejected_rows: Collection[int]
    image_digests: dict[int, str]
    """By COCO image id."""


class _SavedReview(BaseModel):
    slotseg_review: Literal[2]
    directory: str
    model: str
    confidence: float = Field(ge=0, le=1)
    names: dict[str, str]
    merges: dict[str, str]
    dropped: set[str]
    rejected: set[str]

    def open_results(self, path: Path) -> _Results:
        for directory in _list_result_directories(path, self.directory, CACHE_FILE):
            with open_cache_file(directory) as file:
                log = RecordLog(file)
                index = read_job_index(log, directory)
                keys = enumerate(map(PIXEL_DIGEST.get_key, index.images), 1)
                digests = {image_id: log[key].decode() for image_id, key in keys if key in log}
            if index.model_digest != self.model:
                continue
            coco = read_json(directory / ANNOTATIONS)
            decisions = Decisions(
                to_percentage(self.confidence), self.names, self.merges, self.dropped
            )
            run = index.command.get_run(directory)
            rejected_rows = self._find_rejected_rows(coco, path)
            self._log_unknown_classes(index.exported_class_keys, path)
            return _Results(
                directory, coco, run, index.exported_class_keys, decisions, rejected_rows, digests
            )
        raise _build_missing_results_error(path, self.directory)

    def _find_rejected_rows(self, coco: dict[str, Any], path: Path) -> set[int]:
        names = {image["id"]: image["file_name"] for image in coco["images"]}
        rows = set()
        for annotation in _list_objects(coco) if self.rejected else ():
            name = names[annotation["image_id"]]
            if compute_object_key(name, annotation["bbox"], annotation["area"]) in self.rejected:
                rows.add(annotation["vector_row"])
        if len(rows) < len(self.rejected):
            rejections = format_count(len(self.rejected) - len(rows), "rejection")
            log_message(f"Ignoring {rejections} in {path}: the results no longer have the object.")
        return rows

    def _log_unknown_classes(self, class_keys: list[str], path: Path) -> None:
        if unknown := sorted({*self.names, *self.merges, *self.dropped} - set(class_keys)):
            log_message(f"Ignoring classes in {path} that the results lack: {', '.join(unknown)}.")


class _SavedReviewVersion1(BaseModel):
    """The file of release 0.1, which holds only while annotations.json is unchanged."""

    slotseg_review: Literal[1]
    folder: str
    results: str
    confidence: float = Field(ge=0, le=1)
    kinds: dict[str, str | None]
    rejected: set[int]

    def open_results(self, path: Path) -> _Results:
        for directory in _list_result_directories(path, self.folder):
            if compute_file_digest(directory / ANNOTATIONS)[:32] != self.results:
                continue
            coco = read_json(directory / ANNOTATIONS)
            class_keys = [category["name"] for category in coco["categories"]]
            if unknown := sorted(self.kinds.keys() - class_keys):
                raise SlotsegError(
                    f"{path} names the class {unknown[0]!r}, which {directory} lacks. Its classes "
                    f"are: {', '.join(class_keys)}."
                )
            decisions = Decisions(
                min_percentage=to_percentage(self.confidence),
                names={key: name for key, name in self.kinds.items() if name is not None},
                merges={},
                dropped={key for key, name in self.kinds.items() if name is None},
            )
            run = Run(directory)
            if coco["info"]["model"] == _VERSION_1_SHIPPED_DIGEST:
                run = Run(PRETRAINED_DIRECTORY / DEFAULT_MODEL)
                coco["info"]["model"] = compute_model_digest(run)
            return _Results(directory, coco, run, class_keys, decisions, self.rejected, {})
        raise _build_missing_results_error(path, self.folder)


_SAVED_REVIEW: TypeAdapter[_SavedReview | _SavedReviewVersion1] = TypeAdapter(
    Annotated[_SavedReview | _SavedReviewVersion1, Field(discriminator="slotseg_review")]
)


def compute_object_key(image_name: str, box: Sequence[int], area: int) -> str:
    """Returns an identifier for an object that does not change when a job gains images."""
    return hash_value([image_name, list(box), area])[:_OBJECT_KEY_LENGTH]


def read_review(path: Path) -> Review | None:
    """Returns the review at `path`, or None if `path` is not a review file.

    Raises:
        SlotsegError: The file is invalid, its results are missing, or it keeps no object.
    """
    content = read_json(path) if path.is_file() and path.suffix.lower() == ".json" else None
    if not (isinstance(content, dict) and "slotseg_review" in content):
        return None
    try:
        saved = _SAVED_REVIEW.validate_python(content)
    except ValidationError as error:
        problem = error.errors()[0]
        field = problem["loc"][1] if len(problem["loc"]) > 1 else "slotseg_review"
        raise SlotsegError(
            f"{path} has an invalid {field!r} ({problem['msg']}). Save it again from the report."
        ) from None
    results = saved.open_results(path)
    categories = results.coco["categories"]
    default_names = [category["name"] for category in categories]
    names_by_key = dict(zip(results.class_keys, default_names, strict=True))
    final_names = list(results.decisions.resolve_names(names_by_key).values())
    examples = _build_examples(results, final_names)
    if not any(examples.names):
        raise SlotsegError(f"{path} keeps no object. Keep a class, or lower the confidence.")
    image_ids = results.image_digests.keys() & examples.image_indices
    info = results.coco["info"]
    settings = info["settings"]
    if _CONFIDENCE_KEY in settings:
        settings[_CONFIDENCE_KEY] = max(settings[_CONFIDENCE_KEY], saved.confidence)
    return Review(
        digest=hash_value([examples, final_names]),
        model_digest=info["model"],
        run=results.run if results.run.is_finished else None,
        settings=settings,
        new_names=dict(zip(default_names, final_names, strict=True)),
        examples=examples,
        image_digests=[results.image_digests[image_id] for image_id in sorted(image_ids)],
    )


def _build_examples(results: _Results, final_names: list[str | None]) -> ClassExamples:
    names: list[str | None] = []
    rows, image_ids, is_rejected = [], [], []
    for annotation in _list_objects(results.coco):
        row = annotation["vector_row"]
        if row in results.rejected_rows:
            names.append(None)
        elif to_percentage(annotation["score"]) >= results.decisions.min_percentage:
            names.append(final_names[annotation["category_id"] - 1])
        else:
            continue
        rows.append(row)
        image_ids.append(annotation["image_id"])
        is_rejected.append(row in results.rejected_rows)
    embeddings = np.load(results.directory / VECTORS, mmap_mode="r")[rows]
    examples = ClassExamples(np.asarray(embeddings), names, image_ids, is_rejected)
    # An object that was drawn by hand has a zero embedding.
    return examples.select_rows(np.flatnonzero(embeddings.any(1)).tolist())


def _list_objects(coco: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the annotations other than proposals."""
    return [annotation for annotation in coco["annotations"] if "vector_row" in annotation]


def _list_result_directories(path: Path, saved_directory: str, *extra_names: str) -> list[Path]:
    """Returns `saved_directory` and the directory of `path`, if they have the result files."""
    return [
        directory
        for directory in (Path(saved_directory), path.parent)
        if all((directory / name).is_file() for name in (ANNOTATIONS, VECTORS, *extra_names))
    ]


def _build_missing_results_error(path: Path, saved_directory: str) -> SlotsegError:
    return SlotsegError(
        f"The results that {path} reviews are no longer in {saved_directory}. If they have moved, "
        "put it beside their report; if they have changed, review them again."
    )
