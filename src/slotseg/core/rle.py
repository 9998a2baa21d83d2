"""Run-length encoding: of masks in COCO's format, and of whole label maps."""

import numpy as np
from pycocotools import mask as coco_mask

from slotseg.core.types import Labels


def encode_rle(mask: np.ndarray, box: tuple[int, ...], shape: tuple[int, ...]) -> str:
    """Encodes a cropped mask as COCO RLE, in time proportional to the area of its box.

    Args:
        mask: Booleans of shape (box height, box width).
        box: The mask's left, top, width and height in the image.
        shape: The image's height and width.

    Returns:
        The compressed `counts` string.
    """
    height, width = shape
    left, top = box[:2]
    columns = np.zeros((mask.shape[1], len(mask) + 2), bool)
    columns[:, 1:-1] = mask.T
    x, y = np.divmod(np.flatnonzero(columns[:, 1:] != columns[:, :-1]), len(mask) + 1)
    boundaries = (left + x) * height + top + y
    if len(mask) == height:
        # A run that reaches the bottom of one column can continue at the top of the next.
        boundaries, multiplicities = np.unique(boundaries, return_counts=True)
        boundaries = boundaries[multiplicities == 1]
    counts = np.diff(boundaries[boundaries < height * width], prepend=0, append=height * width)
    rle = coco_mask.frPyObjects({"counts": counts.tolist(), "size": shape}, height, width)
    return rle["counts"].decode()


def encode_label_runs(labels: Labels) -> tuple[np.ndarray, np.ndarray]:
    """Returns the value and the length of each run of `labels`, in row-major order."""
    flat = labels.ravel()
    starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
    return flat[starts], np.diff(starts, append=len(flat)).astype(np.uint32)
