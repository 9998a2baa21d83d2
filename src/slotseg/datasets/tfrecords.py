"""Random access to TFRecord files, without TensorFlow."""

import struct
from pathlib import Path
from typing import Any, NamedTuple

from slotseg.core.errors import SlotsegError
from slotseg.core.extras import import_extra

# A record is its length, a checksum, the payload and another checksum.
_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4


class Record(NamedTuple):
    """The location of one record's payload."""

    path: Path
    offset: int
    length: int

    def read_features(self) -> Any:
        """Returns the feature map of the record's `Example`.

        Raises:
            SlotsegError: If the payload is corrupt.
        """
        example = import_extra("tfrecord.example_pb2", "tfrecords").Example()
        decode_error = import_extra("google.protobuf.message", "tfrecords").DecodeError
        with self.path.open("rb") as file:
            file.seek(self.offset)
            try:
                example.ParseFromString(file.read(self.length))
            except decode_error:
                raise SlotsegError(f"{self.path} is corrupt. Download it again.") from None
        return example.features.feature


def list_records(path: Path) -> list[Record]:
    """Indexes the records of an uncompressed TFRecord file.

    Raises:
        SlotsegError: If the file is truncated.
    """
    records, offset, file_size = [], 0, path.stat().st_size
    with path.open("rb") as file:
        while offset + _HEADER.size <= file_size:
            file.seek(offset)
            length, _ = _HEADER.unpack(file.read(_HEADER.size))
            records.append(Record(path, offset + _HEADER.size, length))
            offset += _HEADER.size + length + _FOOTER_BYTES
    if offset != file_size:
        raise SlotsegError(f"{path} is truncated. Download it again.")
    return records
