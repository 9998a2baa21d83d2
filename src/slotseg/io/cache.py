"""Digests of values and files, and a disk cache of arrays that is keyed by them."""

import dataclasses
import hashlib
import math
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from collections.abc import Set as AbstractSet
from contextlib import contextmanager, suppress
from enum import Enum
from numbers import Number
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import platformdirs
from pydantic import BaseModel

from slotseg.core.errors import SlotsegError
from slotseg.core.files import PARTIAL_SUFFIX, write_atomically

_DIGEST_LENGTH = 32
_STALE_FILE_SECONDS = 24 * 3600


def hash_array(array: np.ndarray) -> str:
    """Returns a hexadecimal digest of the shape and the bytes of `array`."""
    digest = hashlib.sha256(repr(array.shape).encode())
    digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:_DIGEST_LENGTH]


def hash_value(value: object) -> str:
    """Returns a hexadecimal digest of `value` that no class name or field name enters.

    Stored runs hold these digests, so the digest of a given value must never change.

    Args:
        value: Any nesting of numbers, strings, bytes, paths, arrays, containers, named tuples,
            dataclasses and configs. The last three count as tuples of their field values.

    Raises:
        TypeError: For any other object.
    """
    text = ascii(_convert_to_builtins(value))
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]


def get_cache_directory() -> Path:
    """Returns the directory of the array cache, under `$SLOTSEG_CACHE` or the user's cache."""
    root = os.environ.get("SLOTSEG_CACHE") or platformdirs.user_cache_dir("slotseg")
    return Path(root).expanduser() / "slotseg-arrays"


def get_cache_size() -> int:
    """Returns the size of the array cache in bytes."""
    return sum(path.stat().st_size for path in get_cache_directory().glob("*/*"))


def clear_cache() -> None:
    """Deletes every cached array."""
    if get_cache_directory().exists():
        shutil.rmtree(get_cache_directory())


class ArrayCache:
    """One file for each array, written atomically, so that any number of jobs can share it."""

    def __init__(self, namespace: str) -> None:
        """Opens the subdirectory `namespace`, and deletes what killed jobs left in it."""
        self._directory = get_cache_directory() / namespace
        for partial_path in self._directory.glob(f".*{PARTIAL_SUFFIX}"):
            # Another job may be writing or renaming it right now.
            with suppress(OSError):
                if time.time() - partial_path.stat().st_mtime > _STALE_FILE_SECONDS:
                    partial_path.unlink()

    def get(self, key: str) -> np.ndarray | None:
        """Returns the memory-mapped array, or None if it is missing or corrupt."""
        try:
            return np.load(self._directory / f"{key}.npy", mmap_mode="r")
        except (OSError, ValueError, EOFError):
            return None

    def require_array(self, key: str) -> np.ndarray:
        """Returns an array that was stored earlier.

        Raises:
            SlotsegError: If it has since been deleted.
        """
        array = self.get(key)
        if array is None:
            raise SlotsegError("The cache was cleared while in use. Rerun the command.")
        return array

    def put(self, key: str, array: np.ndarray, remaining_count: int = 0) -> None:
        """Stores `array`.

        Raises:
            SlotsegError: If the disk lacks space for it and `remaining_count` more of its size.
        """
        with self._open_for_writing(key, array.nbytes * (1 + remaining_count)) as file:
            np.save(file, array)

    def put_rows(
        self, key: str, rows: Iterable[np.ndarray], max_row_count: int, row_shape: tuple[int, ...]
    ) -> None:
        """Streams up to `max_row_count` uint8 arrays of `row_shape` into one stacked array.

        Raises:
            SlotsegError: If the disk lacks space for `max_row_count` rows.
        """
        with self._open_for_writing(key, max_row_count * math.prod(row_shape)) as file:
            # NumPy pads the header so that the first axis can be rewritten in place.
            header = {"descr": "|u1", "fortran_order": False, "shape": (max_row_count, *row_shape)}
            np.lib.format.write_array_header_1_0(file, header)
            row_count = 0
            for row in rows:
                file.write(row.tobytes())
                row_count += 1
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, header | {"shape": (row_count, *row_shape)})

    @contextmanager
    def _open_for_writing(self, key: str, required_bytes: int) -> Iterator[BinaryIO]:
        with write_atomically(self._directory / f"{key}.npy") as partial_path:
            free_bytes = shutil.disk_usage(self._directory).free
            if required_bytes > free_bytes:
                raise SlotsegError(
                    f"The cache needs {required_bytes / 1e6:.0f} MB, and {free_bytes / 1e6:.0f} MB "
                    f"are free in {get_cache_directory()}. Delete that directory, or set "
                    "SLOTSEG_CACHE to one on a larger disk."
                )
            with partial_path.open("wb") as file:
                yield file


def _convert_to_builtins(value: Any) -> Any:
    """Returns `value` in built-in types, whose `repr` holds only data."""
    if isinstance(value, list):
        return [_convert_to_builtins(item) for item in value]
    if isinstance(value, tuple):
        return tuple(_convert_to_builtins(item) for item in value)
    if isinstance(value, Mapping):
        return dict(_convert_to_builtins(item) for item in value.items())
    if isinstance(value, AbstractSet):
        return sorted((_convert_to_builtins(item) for item in value), key=ascii)
    if isinstance(value, BaseModel):
        return _convert_to_builtins(tuple(field_value for _, field_value in value))
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return _convert_to_builtins(tuple(getattr(value, field.name) for field in fields))
    return _convert_scalar(value)


def _convert_scalar(value: Any) -> Any:
    if isinstance(value, Enum):
        return _convert_to_builtins(value.value)
    if isinstance(value, np.ndarray):
        return value.dtype.str, hash_array(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, Number | str | bytes | range):
        return value
    raise TypeError(f"Cannot hash a value of type {type(value).__name__}.")
