"""Converts foreground masks, which hold no instance ids, to label maps."""

import numpy as np
from scipy import ndimage

from slotseg.core.types import Labels

# `read_label_map` packs an RGB colour into one integer, so grey levels are multiples of this.
_PACKED_GREY_STEP = 0x010101
_WHITE_LEVELS = 0xFF, 0xFFFF, 0xFFFFFF
_MIN_EDGE_LEVELS = 3
_MAX_FLAT_EDGE_FRACTION = 0.1
_EIGHT_NEIGHBOURS = np.ones((3, 3), bool)


def is_black_and_white(mask: Labels) -> bool:
    """Tells whether `mask` is white objects on black, with or without anti-aliased edges.

    Intermediate values are anti-aliasing if they form no flat regions, which instance ids do, and
    each is rarer than white.
    """
    white = int(mask.max())
    if white not in _WHITE_LEVELS or mask.min() < 0:
        return False
    is_edge = (mask > 0) & (mask < white)
    levels, counts = np.unique(mask[is_edge], return_counts=True)
    if not len(levels):
        return True
    has_colors = white == _WHITE_LEVELS[-1] and (levels % _PACKED_GREY_STEP).any()
    if has_colors or len(levels) < _MIN_EDGE_LEVELS or counts.max() >= (mask == white).sum():
        return False
    is_flat = ndimage.minimum_filter(mask, 3) == ndimage.maximum_filter(mask, 3)
    return bool(is_flat[is_edge].mean() < _MAX_FLAT_EDGE_FRACTION)


def is_binary(mask: Labels) -> bool:
    """Tells whether `mask` has at most one foreground value, anti-aliasing aside."""
    return bool(((mask == 0) | (mask == max(0, mask.max()))).all()) or is_black_and_white(mask)


def label_components(mask: Labels) -> Labels:
    """Thresholds a binary mask at half its maximum and labels the 8-connected components."""
    return ndimage.label(mask > mask.max() // 2, _EIGHT_NEIGHBOURS)[0]
