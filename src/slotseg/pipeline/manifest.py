"""The inputs and settings of a directory's results, and whether a new job would discard any."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field

from slotseg.core.config import Config
from slotseg.core.errors import UnreadableError, format_option, format_setting
from slotseg.core.files import compute_file_digest
from slotseg.core.progress import track_progress
from slotseg.io.cache import hash_value
from slotseg.io.entries import Entry
from slotseg.pipeline.options import OPTION_KEYS, JobOptions

# Hashing more bytes than this shows a progress bar.
_PROGRESS_THRESHOLD_BYTES = 2_000_000_000
_DIGEST_LENGTH = 32


class InputRecord(NamedTuple):
    """One input file or array of a job.

    Attributes:
        name: Its name in the results.
        path_digest: A digest of its absolute path, so that shared results reveal no path. None
            for an array.
        version: A digest of its size and modification time, which saves hashing it again.
        digest: A digest of its content. Empty if it cannot be read.
        key: The cache key of its first image.
    """

    name: str
    path_digest: str | None
    version: str
    digest: str
    key: str = ""


class Manifest(Config):
    """What a job's results were computed from."""

    settings: dict[str, Any]
    """The value of `Job.settings`."""
    inputs: list[InputRecord]
    """The inputs that have results."""
    yolo: bool
    """Whether the job exports a YOLO data set."""
    splits: dict[str, Literal["train", "val", "test"]] = Field(default_factory=dict)
    """The YOLO split of each group of images."""
    media: dict[str, str] = Field(default_factory=dict)
    """The relative path of each image copy and overlay video, by media key."""

    def to_bytes(self) -> bytes:
        """Serializes the manifest as JSON."""
        # Unlike pydantic's serializer, this one accepts file names that are not valid Unicode.
        return json.dumps(self.model_dump()).encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self | None:
        """Returns the manifest that `to_bytes` serialized, or None if `content` is invalid."""
        try:
            return cls.model_validate(json.loads(content))
        except ValueError:
            return None

    def describe_changed_setting(self, settings: Mapping[str, Any]) -> str | None:
        """Returns a phrase for the first difference from `settings`, or None if there is none."""
        if self.settings.get("pipeline_version") != settings["pipeline_version"]:
            return "of another version of slotseg"
        if self.settings.get("model") != settings["model"]:
            return "of another model"
        for key in {**settings, **self.settings}:
            stored, requested = self.settings.get(key), settings.get(key)
            if stored != requested and key == "examples":
                return f"for other {format_option('examples')} boxes"
            if stored != requested:
                return f"for {_format_value(key, stored)}, not {_format_value(key, requested)}"
        return None


def identify_inputs(entries: list[Entry], digest_cache: dict[str, str]) -> list[InputRecord]:
    """Returns the record of each entry, without its `key`.

    Args:
        entries: The job's inputs.
        digest_cache: The content digest of each file version. New versions are added to it.
    """
    versions = [_compute_version(entry) for entry in entries]
    new_files = [
        (version, entry.path)
        for version, entry in zip(versions, entries, strict=True)
        if entry.path and version and version not in digest_cache
    ]
    files: Iterable[tuple[str, Any]] = new_files
    if sum(path.stat().st_size for _, path in new_files) > _PROGRESS_THRESHOLD_BYTES:
        files = track_progress(new_files, "Checking files", len(new_files))
    for version, path in files:
        with suppress(OSError):
            digest_cache[version] = compute_file_digest(path)[:_DIGEST_LENGTH]

    records = []
    for entry, version in zip(entries, versions, strict=True):
        if entry.path:
            path_digest = hash_value(str(entry.path.resolve()))
            digest = digest_cache.get(version, "")
            records.append(InputRecord(entry.name, path_digest, version, digest))
        else:
            records.append(InputRecord(entry.name, None, version, digest=version))
    return records


def describe_lost_input(
    previous_inputs: Iterable[InputRecord], inputs: list[InputRecord], entries: list[Entry]
) -> str | None:
    """Returns a phrase for the first previous input that would lose its result, if there is one.

    A file that has changed is not lost, because it gets a new result.

    Args:
        previous_inputs: The inputs that have results in the output directory.
        inputs: The inputs of the new job.
        entries: The entry of each of `inputs`.
    """
    contents = {(record.name, record.digest) for record in inputs}
    by_path = {
        record.path_digest: (record, entry)
        for record, entry in zip(inputs, entries, strict=True)
        if record.path_digest
    }
    for previous in previous_inputs:
        if (previous.name, previous.digest) in contents:
            continue
        if previous.path_digest not in by_path:
            return f"of other images, such as {previous.name}"
        record, entry = by_path[previous.path_digest]
        if record.digest != previous.digest and not _is_readable(entry):
            return f"of {previous.name}, which can no longer be read"
    return None


def _format_value(key: str, value: Any) -> str:
    """Returns the setting `key` with `value` as the user would write it."""
    options = {setting: option for option, setting in OPTION_KEYS.items()}
    options |= {name: name for name in (*JobOptions.model_fields, "moving")}
    if key not in options:
        return format_setting(key, value)
    if value is None:
        return f"the default {format_option(options[key])}"
    return format_option(options[key], value)


def _compute_version(entry: Entry) -> str:
    try:
        return entry.compute_digest()
    except (OSError, UnreadableError):
        return ""


def _is_readable(entry: Entry) -> bool:
    try:
        return sum(1 for _ in entry.read(range(entry.frame_count or 1), None)) > 0
    except UnreadableError:
        return False
