"""The sequence that `segment`, `discover` and a model return for several images."""

import os
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np

from slotseg.core.errors import SlotsegError
from slotseg.core.segmentation import Segmentation
from slotseg.core.types import Pixels
from slotseg.io.entries import Entry
from slotseg.pipeline.export import JobOutput
from slotseg.pipeline.plan import WorkItem
from slotseg.pipeline.records import ResultRecord
from slotseg.pipeline.summary import Summary

MAX_BYTES_IN_MEMORY = 8_000_000


class Results(Sequence[Segmentation]):
    """One `Segmentation` for each readable input, in order, decoded on access.

    The results are an independent copy: later calls and changes to files do not affect them.

    Args:
        output: What the job has computed.
        summary: Its counts, warnings and scores.
        directory: Its output directory, if any.

    Attributes:
        folder: The output directory. None if no files were written.
        scores: The scores against ground truth, if the input directory has any.
        has_training_scores: Whether `scores` are on the images that `discover` trained on.
        warnings: Signs that the masks are wrong, each with a remedy.
        clips: The number of tracked clips.
        skipped: The cause for each file or frame without a result, by name.
        class_model: The classes or clusters that define each object's `kind`.
        has_scene_images: Whether `folder` is a run that stores images of a camera's scene.
    """

    def __init__(self, output: JobOutput, summary: Summary, directory: Path | None) -> None:
        self._provenances = [_Provenance.from_item(item) for item in output.items]
        self._records = _SpooledRecords(output.cache[item.key] for item in output.items)
        self._classes = output.classes
        self._summary = summary
        self.folder = directory
        self.scores = summary.scores
        self.has_training_scores = summary.has_training_scores
        self.warnings = summary.findings
        self.clips = summary.clips
        self.skipped = summary.skipped
        self.class_model = output.classes.class_model
        self.has_scene_images = False

    def __len__(self) -> int:
        return len(self._provenances)

    @overload
    def __getitem__(self, index: int) -> Segmentation: ...
    @overload
    def __getitem__(self, index: slice) -> list[Segmentation]: ...
    def __getitem__(self, index: int | slice) -> Segmentation | list[Segmentation]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        position = range(len(self))[index]
        provenance = self._provenances[position]
        record = ResultRecord(self._records[position])
        result = record.to_segmentation(provenance.name, self._classes.get_image_classes(position))
        return replace(result, **provenance._asdict())

    def format_counts(self) -> str:
        """Returns a phrase with the numbers of images, objects and skipped inputs."""
        return self._summary.format_counts()

    def __repr__(self) -> str:
        return f"<Results of {self.format_counts()}>"


class _Provenance(NamedTuple):
    """The fields of a `Segmentation` that its cache record lacks."""

    name: str
    path: Path | None
    frame: int | None
    tracked: bool
    load_image: Callable[[], Pixels]

    @classmethod
    def from_item(cls, item: WorkItem) -> "_Provenance":
        loader = _ImageLoader(item.entry, item.frame)
        return cls(item.name, item.entry.path, item.frame_in_file, bool(item.clip), loader)


class _ImageLoader:
    """Decodes an input image again, and raises an error if its file has changed."""

    __slots__ = "_entry", "_file_version", "_frame"

    def __init__(self, entry: Entry, frame: int) -> None:
        self._entry = entry
        self._frame = frame
        self._file_version = _read_file_version(entry.path)

    def __call__(self) -> Pixels:
        path = self._entry.path
        if _read_file_version(path) != self._file_version:
            raise SlotsegError(f"{path} has changed since it was segmented. Segment it again.")
        return self._entry.read_pixels(self._frame)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles only this image of an in-memory entry, which may hold a whole clip."""
        if self._entry.path:
            return super().__reduce_ex__(protocol)
        return partial, (np.asarray, self())


class _SpooledRecords:
    """A list of records that moves to a temporary file beyond `MAX_BYTES_IN_MEMORY`.

    The file is open only during a read, and is deleted with this object.
    """

    def __init__(self, records: Iterable[bytes]) -> None:
        self._offsets = array("q", [0])
        self._buffer: list[bytes] = []
        self._path: Path | None = None
        for record in records:
            self._offsets.append(self._offsets[-1] + len(record))
            self._buffer.append(record)
            if self._offsets[-1] > MAX_BYTES_IN_MEMORY:
                self._flush_buffer()

    def __getitem__(self, index: int) -> bytes:
        if self._path is None:
            return self._buffer[index]
        with self._path.open("rb") as file:
            file.seek(self._offsets[index])
            return file.read(self._offsets[index + 1] - self._offsets[index])

    def __reduce__(self) -> tuple[Any, ...]:
        return _SpooledRecords, ([self[index] for index in range(len(self._offsets) - 1)],)

    def _flush_buffer(self) -> None:
        if self._path is None:
            descriptor, name = tempfile.mkstemp(prefix="slotseg-")
            os.close(descriptor)
            self._path = Path(name)
            weakref.finalize(self, _delete_temporary_file, self._path, os.getpid())
        with self._path.open("ab") as file:
            file.writelines(self._buffer)
        self._buffer.clear()


def _delete_temporary_file(path: Path, owner_pid: int) -> None:
    # A forked process inherits the finalizer, but must leave the file to its parent.
    if os.getpid() == owner_pid:
        path.unlink(missing_ok=True)


def _read_file_version(path: Path | None) -> tuple[int, int] | None:
    if path is None or not path.exists():
        return None
    status = path.stat()
    return status.st_size, status.st_mtime_ns
