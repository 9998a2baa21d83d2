"""Atomic writes, file digests and JSON files."""

import hashlib
import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from slotseg.core.errors import SlotsegError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a hidden temporary path, which is renamed to `path` if the block succeeds.

    Missing parent directories are created. A reader never sees a partly written file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def compute_file_digest(path: Path) -> str:
    """Returns the SHA-256 digest of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    """Writes `value` to `path` atomically, as JSON with the given `indent`."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=indent) + "\n", encoding="utf-8")


def parse_json(content: bytes, path: Path) -> Any:
    """Parses `content`, which was read from `path`.

    Raises:
        SlotsegError: The content is not valid JSON, or is nested too deeply.
    """
    try:
        return json.loads(content)
    except ValueError as error:
        raise SlotsegError(f"{path} is not valid JSON ({error}). Repair or replace it.") from None
    except RecursionError:
        raise SlotsegError(f"{path} is JSON that is nested too deeply. Replace it.") from None


def read_json(path: Path) -> Any:
    """Reads the JSON file at `path`.

    Raises:
        SlotsegError: The file is not valid JSON, or is nested too deeply.
    """
    return parse_json(path.read_bytes(), path)
