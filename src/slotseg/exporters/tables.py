"""Writes tabular results: CSV text, the object table and the embedding matrix."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from slotseg.core.progress import escape_unprintable

_FORMULA_PREFIXES = "=", "+", "-", "@"


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """Returns `rows` as CSV. Text that a spreadsheet would evaluate gets a leading apostrophe."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(_escape_cell, row) for row in rows)
    return buffer.getvalue()


def write_table(
    path: Path, columns: Sequence[str], batches: Iterable[Iterable[Mapping[str, Any]]]
) -> None:
    """Writes a CSV file, with one batch of rows in memory at a time.

    Args:
        path: The file to write.
        columns: The header.
        batches: Rows that map column names to values. A missing value gives an empty cell.
    """
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(format_csv([columns]))
        for rows in batches:
            file.write(format_csv(map(row.get, columns) for row in rows))


def write_embeddings(path: Path, batches: Iterable[np.ndarray]) -> None:
    """Writes the concatenation of float16 `batches`, of shape (rows, dim), as a NumPy file."""
    with path.open("wb") as file:
        # NumPy pads the header, so it keeps its length when it is rewritten with the final shape.
        row_count = dimension = 0
        _write_npy_header(file, (row_count, dimension))
        for batch in batches:
            file.write(batch.tobytes())
            row_count += len(batch)
            dimension = batch.shape[1]
        file.seek(0)
        _write_npy_header(file, (row_count, dimension))


def _write_npy_header(file: IO[bytes], shape: tuple[int, int]) -> None:
    header = {"descr": "<f2", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def _escape_cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = escape_unprintable(value)
    return f"'{text}" if value.startswith(_FORMULA_PREFIXES) else text
