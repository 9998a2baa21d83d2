"""An append-only key-value file, in which a crash loses at most the record being written."""

import os
import struct
import zlib
from collections.abc import Mapping
from typing import IO

import numpy as np
from safetensors.numpy import save

_MAGIC = b"slotseg records 1\n"
# The key length, the record length, and the CRC-32 of key and record.
_HEADER = struct.Struct("<HQI")


class RecordLog:
    """Maps strings to bytes. The last record of a key is its value.

    Args:
        file: A seekable binary file. It is read up to its first corrupt record, and truncated
            there if it is writable.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._end_offset = 0
        self._extents: dict[str, tuple[int, int]] = {}
        self._scan_records()
        if file.writable():
            file.truncate(self._end_offset)

    def __len__(self) -> int:
        return len(self._extents)

    def __contains__(self, key: str) -> bool:
        return key in self._extents

    def __getitem__(self, key: str) -> bytes:
        offset, length = self._extents[key]
        self._file.seek(offset)
        return self._file.read(length)

    def __setitem__(self, key: str, record: bytes) -> None:
        encoded_key = key.encode()
        checksum = zlib.crc32(record, zlib.crc32(encoded_key))
        header = _HEADER.pack(len(encoded_key), len(record), checksum)
        self._file.seek(self._end_offset)
        self._file.writelines([b"" if self._end_offset else _MAGIC, header, encoded_key, record])
        self._file.flush()
        self._index_record(encoded_key, len(record))

    def _scan_records(self) -> None:
        file = self._file
        file_size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if file.read(len(_MAGIC)) != _MAGIC:
            return
        self._end_offset = len(_MAGIC)
        while self._end_offset + _HEADER.size <= file_size:
            key_length, length, checksum = _HEADER.unpack(file.read(_HEADER.size))
            if not key_length or file.tell() + key_length + length > file_size:
                return
            encoded_key = file.read(key_length)
            if zlib.crc32(file.read(length), zlib.crc32(encoded_key)) != checksum:
                return
            self._index_record(encoded_key, length)

    def _index_record(self, encoded_key: bytes, length: int) -> None:
        """Registers the record of `length` bytes that ends at the current file position."""
        self._end_offset = self._file.tell()
        self._extents[encoded_key.decode(errors="replace")] = self._end_offset - length, length


def pack_arrays(values: Mapping[str, np.ndarray | bytes]) -> bytes:
    """Serializes `values` as safetensors. A bytes value loads as a uint8 array."""
    arrays = {}
    for name, value in values.items():
        if isinstance(value, bytes):
            arrays[name] = np.frombuffer(value, np.uint8)
        else:
            arrays[name] = np.array(value, order="C")
    return save(arrays)
