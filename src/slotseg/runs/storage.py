"""The files of a run directory, listed with their checksums in its `config.json`."""

import hashlib
from pathlib import Path
from typing import Any

from slotseg.core.errors import SlotsegError, format_option
from slotseg.core.files import compute_file_digest, read_json, write_atomically, write_json

RUN_FORMAT = 2

CONFIG_NAME = "config.json"
METRICS_NAME = "metrics.jsonl"
WEIGHTS_NAME = "weights.safetensors"
CHECKPOINT_NAME = "checkpoint.safetensors"
RECORDS_NAME = "records"
STAGES_NAME = "stages"
RUN_FILES = (
    CONFIG_NAME,
    METRICS_NAME,
    WEIGHTS_NAME,
    CHECKPOINT_NAME,
    RECORDS_NAME,
    STAGES_NAME,
)
"""The files and directories that a run may have at its top level."""


def read_header(directory: Path) -> dict[str, Any]:
    """Reads the `config.json` of the run or stage in `directory`.

    Raises:
        SlotsegError: The directory is not a run, has a newer format, or the file is incomplete.
    """
    path = directory / CONFIG_NAME
    header = read_json(path) if path.is_file() else None
    if not isinstance(header, dict) or not isinstance(header.get("format"), int):
        raise SlotsegError(
            f"{directory} is not a slotseg run. Give the {format_option('out')} directory of a "
            "training command."
        )
    if header["format"] > RUN_FORMAT:
        raise SlotsegError(
            f"{directory} has run format {header['format']}, and this release reads up to "
            f"{RUN_FORMAT}. Upgrade slotseg."
        )
    header.setdefault("files", {})
    field_types = {"data": str, "settings": dict, "files": dict}
    if not all(isinstance(header.get(name), kind) for name, kind in field_types.items()):
        raise SlotsegError(f"{path} is incomplete. Restore it from a copy.")
    return header


def list_run_files(directory: Path) -> list[Path]:
    """Returns the files of the run in `directory` and of its stages, without hidden files."""
    paths = [directory / name for name in RUN_FILES]
    for name in RECORDS_NAME, STAGES_NAME:
        paths.extend(sorted((directory / name).rglob("[!.]*")))
    return [path for path in paths if path.is_file()]


class RunStorage:
    """Checked access to the files of a top-level run and of all its stages.

    A file is unlisted while it is replaced, and an unlisted file is read without a check. Writes
    are atomic, so a killed process never leaves a run that looks corrupt.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._config_path = directory / CONFIG_NAME

    def read(self, path: Path) -> bytes | None:
        """Returns the content of `path`, or None if the run has no such file.

        Raises:
            SlotsegError: The file is listed, and is missing or has another checksum.
        """
        expected_checksum = self.get_checksum(path)
        try:
            content = path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            content = None
        if expected_checksum is None:
            return content
        if content is not None and hashlib.sha256(content).hexdigest() == expected_checksum:
            return content
        if self.get_checksum(path) != expected_checksum:
            # A process that is still training has replaced the file since the first lookup.
            return content
        if content is None:
            raise _create_missing_file_error(path)
        raise SlotsegError(
            f"{path} is corrupt: its checksum is not the one in {self._config_path}. Restore it "
            "from a copy, or train again."
        )

    def write(self, path: Path, content: bytes) -> None:
        """Writes `content` to `path` atomically, and lists the file with its checksum."""
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
            self._set_checksum(path, None)
        self._set_checksum(path, hashlib.sha256(content).hexdigest())

    def delete(self, path: Path) -> None:
        """Unlists and deletes the file at `path`, if there is one."""
        self._set_checksum(path, None)
        path.unlink(missing_ok=True)

    def write_header(self, directory: Path, data_digest: str, settings: dict[str, Any]) -> None:
        """Writes the `config.json` of the top-level run or of the stage in `directory`.

        The top-level file also lists every file that is already in the run.
        """
        header = {"format": RUN_FORMAT, "data": data_digest, "settings": settings}
        path = directory / CONFIG_NAME
        if path != self._config_path:
            self._set_checksum(path, None)
            write_json(path, header)
            self._set_checksum(path, compute_file_digest(path))
            return
        checksums = self._read_checksums()
        for file_path in filter(self._is_listable, list_run_files(directory)):
            if self._get_key(file_path) not in checksums:
                checksums[self._get_key(file_path)] = compute_file_digest(file_path)
        write_json(path, header | {"files": dict(sorted(checksums.items()))})

    def get_checksum(self, path: Path) -> str | None:
        """Returns the listed SHA-256 digest of `path`, or None if it is not listed."""
        return self._read_checksums().get(self._get_key(path))

    def require_listed_files(self, directory: Path) -> None:
        """Checks that the listed files under `directory` exist. A checkpoint may be deleted.

        Raises:
            SlotsegError: A listed file is missing.
        """
        for key in self._read_checksums():
            path = self._directory / key
            is_required = path.is_relative_to(directory) and path.name != CHECKPOINT_NAME
            if is_required and not path.is_file():
                raise _create_missing_file_error(path)

    def _is_listable(self, path: Path) -> bool:
        # Metrics grow by appending, and a file cannot hold its own checksum.
        return path.name != METRICS_NAME and path != self._config_path

    def _get_key(self, path: Path) -> str:
        return path.relative_to(self._directory).as_posix()

    def _read_checksums(self) -> dict[str, str]:
        return read_header(self._directory)["files"] if self._config_path.is_file() else {}

    def _set_checksum(self, path: Path, checksum: str | None) -> None:
        if not (self._is_listable(path) and self._config_path.is_file()):
            return
        header = read_header(self._directory)
        checksums, key = header["files"], self._get_key(path)
        if checksums.get(key) == checksum:
            return
        if checksum is None:
            del checksums[key]
        else:
            checksums[key] = checksum
        write_json(self._config_path, header | {"files": dict(sorted(checksums.items()))})


def _create_missing_file_error(path: Path) -> SlotsegError:
    return SlotsegError(f"{path} is missing from the run. Restore it from a copy, or train again.")
