"""The caches of a job. Keys are content digests, so no result is computed twice."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from slotseg.core.record_log import RecordLog
from slotseg.pipeline.plan import WorkItem
from slotseg.pipeline.records import ResultRecord

CACHE_FILE = ".slotseg-journal"
"""The file in which an output directory keeps its `ResultCache`."""


class ResultCache:
    """Maps keys to records. Writes go to the current job's log, which takes precedence in reads.

    Args:
        working_log: The records of the current job.
        published_log: The records of the last finished job in the same output directory.
    """

    def __init__(self, working_log: RecordLog, published_log: RecordLog | None = None) -> None:
        self._working_log = working_log
        self._published_log = published_log or working_log

    def __contains__(self, key: str) -> bool:
        return key in self._working_log or key in self._published_log

    def __getitem__(self, key: str) -> bytes:
        return (self._working_log if key in self._working_log else self._published_log)[key]

    def __setitem__(self, key: str, record: bytes) -> None:
        self._working_log[key] = record

    def read_record(self, item: WorkItem) -> ResultRecord:
        """Returns the result of `item`, which must be in the cache."""
        return ResultRecord(self[item.key])


class MediaCache:
    """Maps keys to image and video files, which are too large to duplicate in a `ResultCache`.

    Args:
        working_directory: Where the current job creates files.
        published_paths: The result files of the last finished job, by key.

    Attributes:
        published_names: The output name of each file that `publish_file` was called for, by key.
    """

    def __init__(self, working_directory: Path, published_paths: Mapping[str, Path]) -> None:
        self._working_directory = working_directory
        self._published_paths = published_paths
        self.published_names: dict[str, str] = {}

    def __contains__(self, key: str) -> bool:
        return self.get_path(key).exists()

    def get_path(self, key: str) -> Path:
        """Returns the path at which the file of `key` is, or is to be created."""
        return self._published_paths.get(key) or self._working_directory / key

    def publish_file(self, key: str, directory: Path, name: str) -> None:
        """Hard-links or copies the file of `key` to the relative path `name` in `directory`."""
        self.published_names[key] = name
        destination = directory / name
        destination.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(self.get_path(key), destination)
        except OSError:
            shutil.copyfile(self.get_path(key), destination)
