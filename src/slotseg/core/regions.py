"""Operations on a label map that work on its horizontal runs, which are far fewer than pixels."""

import numpy as np

from slotseg.core.rle import encode_label_runs
from slotseg.core.types import Labels

Window = tuple[slice, slice]
"""The rows and the columns of a bounding box."""


def find_windows(labels: Labels) -> dict[int, Window]:
    """Returns the bounding window of each value of `labels` (height, width), in ascending order."""
    if not labels.size:
        return {}
    height, width = labels.shape
    is_start = np.ones(labels.shape, bool)
    np.not_equal(labels[:, 1:], labels[:, :-1], out=is_start[:, 1:])
    starts = np.flatnonzero(is_start)
    rows, lefts = np.divmod(starts, width)
    rights = lefts + np.diff(starts, append=height * width)
    run_labels = labels[rows, lefts]
    order = np.argsort(run_labels, kind="stable")
    values, first_runs = np.unique(run_labels[order], return_index=True)
    columns = (
        values,
        rows[order[first_runs]],
        np.maximum.reduceat(rows[order], first_runs) + 1,
        np.minimum.reduceat(lefts[order], first_runs),
        np.maximum.reduceat(rights[order], first_runs),
    )
    return {
        label: (slice(top, bottom), slice(left, right))
        for label, top, bottom, left, right in np.stack(columns, 1, dtype=np.int64).tolist()
    }


def find_object_windows(labels: Labels) -> dict[int, Window]:
    """Returns the results of `find_windows` for the positive values of `labels`."""
    return {label: window for label, window in find_windows(labels).items() if label > 0}


def count_label_pixels(labels: Labels, label_count: int) -> np.ndarray:
    """Returns how often each value below `label_count` occurs in `labels`."""
    values, lengths = encode_label_runs(labels)
    return np.bincount(values, lengths, label_count).astype(np.int64)


def map_labels(labels: Labels, table: np.ndarray) -> np.ndarray:
    """Returns `table[labels]` for a one-dimensional `table`."""
    values, lengths = encode_label_runs(labels)
    return table[values].repeat(lengths).reshape(labels.shape)
