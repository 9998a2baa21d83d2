"""Read access to the unedited results and the input images of a finished job."""

import shutil
import tempfile
import threading
import weakref
from functools import lru_cache
from pathlib import Path

from slotseg.core.errors import SlotsegError, format_command
from slotseg.core.record_log import RecordLog
from slotseg.core.types import Pixels
from slotseg.editing.annotation import ImageAnnotation, ObjectInfo
from slotseg.editing.store import get_image_key
from slotseg.io.sources import Source
from slotseg.pipeline.job_index import open_cache_file, read_job_index
from slotseg.pipeline.manifest import identify_inputs
from slotseg.pipeline.options import JobOptions, open_source
from slotseg.pipeline.records import ResultRecord

_CACHED_IMAGE_COUNT = 4


class FinishedJob:
    """A snapshot of an output directory, which later jobs do not change. It is thread-safe.

    Args:
        directory: The output directory of `segment` or `discover`.

    Attributes:
        directory: That directory.
        index: The job's images and classes.
        image_keys: The key under which each image's edits are stored.

    Raises:
        SlotsegError: The directory has no results, or their inputs no longer exist.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        # A private copy lets a later job replace the cache, which Windows refuses for open files.
        cache_copy = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, cache_copy.close)
        with open_cache_file(directory) as file:
            shutil.copyfileobj(file, cache_copy)
        self._log = RecordLog(cache_copy)
        self._log_lock = threading.Lock()
        self.index = read_job_index(self._log, directory)
        self.image_keys = [get_image_key(image.digest, image.frame) for image in self.index.images]
        self._entries = {entry.name: entry for entry in self.open_inputs().entries}
        self._digest_cache: dict[str, str] = {}
        self.read_pixels = lru_cache(_CACHED_IMAGE_COUNT)(self._decode_pixels)

    def open_inputs(self) -> Source:
        """Lists the job's inputs as they are now.

        Raises:
            SlotsegError: They were in memory, or have moved relative to the output directory.
        """
        command = self.index.command
        paths = command.get_input_paths(self.directory)
        if not paths:
            raise SlotsegError(
                f"The results in {self.directory} are of images in memory. A review needs files."
            )
        for path in paths:
            if not path.exists():
                raise SlotsegError(
                    f"{path}, an input of {self.directory}, no longer exists. If either has moved, "
                    f"repeat the {format_command('segment')} command with the new paths."
                )
        return open_source(paths, JobOptions.parse(command.options), command.moving)

    def read_annotation(self, image_index: int) -> ImageAnnotation:
        """Returns the model's result for the image at `image_index`."""
        with self._log_lock:
            record = ResultRecord(self._log[self.index.images[image_index].key])
        class_keys = list(self.index.class_names)
        class_ids = self.index.class_ids[self.index.get_object_rows(image_index)].tolist()
        objects = {
            segment.id: ObjectInfo(class_keys[class_id - 1], segment.confidence)
            for segment, class_id in zip(record.read_objects(), class_ids, strict=True)
        }
        return ImageAnnotation(record.read_labels(), objects)

    def _decode_pixels(self, image_index: int) -> Pixels:
        """Returns an input image, but only if its file still has the content that was segmented."""
        image = self.index.images[image_index]
        entry = self._entries.get(image.entry_name)
        if entry is None or identify_inputs([entry], self._digest_cache)[0].digest != image.digest:
            raise SlotsegError(
                f"{image.name} has changed since it was segmented. Segment it again."
            )
        return entry.read_pixels(image.frame)
