"""The index of a finished job, by which a later job or a review finds its unedited results."""

import json
import os
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np
from safetensors.numpy import load

from slotseg.core.errors import SlotsegError, format_command
from slotseg.core.record_log import RecordLog, pack_arrays
from slotseg.core.segmentation import Segment
from slotseg.editing.decisions import to_percentage
from slotseg.pipeline.cache import CACHE_FILE
from slotseg.pipeline.export import JobOutput
from slotseg.postprocess.class_assignment import ClusterModel
from slotseg.pretrained import PRETRAINED_DIRECTORY, is_packaged
from slotseg.runs.run import Run

INDEX_KEY = "job-index"
"""The index's key in the result cache."""

_ARRAY_FIELDS = ("offsets", "class_ids", "percentages", "image_confidences")


class JobCommand(NamedTuple):
    """The arguments that repeat a job. Paths are relative to its output directory.

    Attributes:
        inputs: The input files and directories. Empty if any input was in memory.
        model: The run's path, or the name of a packaged model.
        overrides: The settings that differ from the run's, by dotted key.
        options: The fields of `JobOptions`.
        moving: Whether static objects were removed.
    """

    inputs: list[str]
    model: str
    overrides: dict[str, Any]
    options: dict[str, Any]
    moving: bool

    def get_input_paths(self, directory: Path) -> list[Path]:
        """Returns the inputs of the job in the output `directory`."""
        return [_join_path(directory, path) for path in self.inputs]

    def get_run(self, directory: Path) -> Run:
        """Returns the model of the job in the output `directory`."""
        is_name = not self.model.startswith(".") and not Path(self.model).is_absolute()
        return Run(_join_path(PRETRAINED_DIRECTORY if is_name else directory, self.model))


class IndexedImage(NamedTuple):
    """The fields of a `WorkItem` that identify its input and its result, without any edits."""

    name: str
    entry_name: str
    frame: int
    digest: str
    key: str


class JobIndex(NamedTuple):
    """A job's images and classes, before any edits.

    Attributes:
        title: The name of the input.
        command: The job's arguments.
        model_digest: The digest of the model's weights and classes.
        is_instance_model: Whether the model can be prompted and fine-tuned.
        min_percentage: The job's confidence threshold in percent.
        class_names: The name of each class by class key, in id order.
        exported_class_keys: The class key of each category in the result files, in id order.
        images: The images that have a result.
        offsets: The index of each image's first object, of shape (images + 1,).
        class_ids: Shape (objects,).
        percentages: The objects' confidences in percent, of shape (objects,).
        image_confidences: The mean confidence of each image, of shape (images,).
        cluster_model: The clusters, unless the model has a classifier.
    """

    title: str
    command: JobCommand
    model_digest: str
    is_instance_model: bool
    min_percentage: int
    class_names: dict[str, str]
    exported_class_keys: list[str]
    images: list[IndexedImage]
    offsets: np.ndarray
    class_ids: np.ndarray
    percentages: np.ndarray
    image_confidences: np.ndarray
    cluster_model: ClusterModel | None

    def get_object_rows(self, image_index: int) -> slice:
        """Returns the rows of `class_ids` and `percentages` for the image at `image_index`."""
        return slice(self.offsets[image_index], self.offsets[image_index + 1])

    def to_bytes(self) -> bytes:
        """Serializes the index as safetensors."""
        fields = self._asdict()
        arrays = {name: fields.pop(name) for name in _ARRAY_FIELDS}
        if cluster_model := fields.pop("cluster_model"):
            arrays["cluster_model"] = cluster_model.to_bytes()
        return pack_arrays(arrays | {"fields": json.dumps(fields).encode()})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Deserializes the `content` that `to_bytes` returned."""
        arrays = load(content)
        fields = json.loads(arrays["fields"].tobytes())
        fields["command"] = JobCommand(*fields["command"])
        fields["images"] = [IndexedImage(*image) for image in fields["images"]]
        fields["cluster_model"] = None
        if "cluster_model" in arrays:
            fields["cluster_model"] = ClusterModel.from_bytes(arrays["cluster_model"].tobytes())
        fields |= {name: arrays[name] for name in _ARRAY_FIELDS}
        return cls(**fields)


def compute_mean_confidence(segments: list[Segment]) -> float:
    """Returns the mean confidence of an image's objects, or else that of its background."""
    objects = [segment for segment in segments if not segment.background]
    return float(np.mean([segment.confidence for segment in objects or segments]))


def summarize_confidences(output: JobOutput) -> tuple[np.ndarray, np.ndarray]:
    """Returns `JobIndex.percentages` and `JobIndex.image_confidences` for `output`."""
    percentages = bytearray()
    image_confidences = []
    for item in output.items:
        segments = output.cache.read_record(item).read_segments()
        image_confidences.append(compute_mean_confidence(segments))
        objects = (segment for segment in segments if not segment.background)
        percentages.extend(to_percentage(segment.confidence) for segment in objects)
    return np.frombuffer(percentages, np.uint8), np.array(image_confidences)


def format_relative_path(path: Path, directory: Path) -> str:
    """Returns `path` relative to `directory` and starting with a dot, if they share a drive."""
    # A link keeps its own name, which the results are named after.
    path = Path(os.path.normpath(path.parent.resolve() / path.name))
    directory = directory.resolve()
    if path.anchor != directory.anchor:
        return str(path)
    return f"./{path.relative_to(directory, walk_up=True).as_posix()}"


def format_model_reference(run: Run, directory: Path) -> str:
    """Returns `JobCommand.model` for `run`, for a job in the output `directory`."""
    if is_packaged(run.directory):
        return run.directory.name
    return format_relative_path(run.directory, directory)


def open_cache_file(directory: Path) -> IO[bytes]:
    """Opens the result cache of the finished job in `directory` for reading.

    Raises:
        SlotsegError: `directory` has no finished job.
    """
    if not (directory / CACHE_FILE).is_file():
        raise SlotsegError(
            f"{directory} holds no results. Give the output directory of "
            f"{format_command('segment')} or {format_command('discover')}."
        )
    return (directory / CACHE_FILE).open("rb")


def read_job_index(log: RecordLog, directory: Path) -> JobIndex:
    """Returns the index in `log`, which is the result cache of `directory`.

    Raises:
        SlotsegError: The cache is corrupt, or from a release that wrote no index.
    """
    if INDEX_KEY not in log:
        raise SlotsegError(
            f"{directory / CACHE_FILE} is corrupt or outdated. Repeat the command that wrote it."
        )
    return JobIndex.from_bytes(log[INDEX_KEY])


def _join_path(directory: Path, relative_path: str) -> Path:
    return Path(os.path.normpath(directory.resolve() / relative_path))
