"""The objects of one tile, as cropped soft masks that know their position in the image."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from slotseg.core.regions import find_object_windows
from slotseg.core.types import Labels
from slotseg.methods.instance.nms import DROPPED_LOGIT, SlotMasks
from slotseg.methods.instance.tiling import Tile

_LEVELS_PER_LOGIT = 16
_MARGIN_THRESHOLD = 127
_PADDING_CELLS = 2


class TileMask(NamedTuple):
    """One object in one tile. It is upsampled only on demand, which bounds the memory."""

    margins: np.ndarray
    """Its logit's lead over the other slots as bytes, which exceed 127 inside the object."""
    bounds: tuple[float, float, float, float]
    """The left, top, right and bottom of `margins`, in image pixels."""
    confidence: float
    embedding: np.ndarray
    tile: Tile
    cut_edges: list[tuple[int, int]]
    """The inner tile boundaries that cut it: the axis (0 for x), and 0 for start or 1 for end."""

    @property
    def box(self) -> tuple[int, int, int, int]:
        """`bounds`, rounded to whole pixels."""
        left, top, right, bottom = self.bounds
        return round(left), round(top), round(right), round(bottom)

    @property
    def area(self) -> float:
        """The approximate number of image pixels that the mask covers."""
        left, top, right, bottom = self.bounds
        return float((self.margins > _MARGIN_THRESHOLD).mean()) * (right - left) * (bottom - top)

    def render_mask(self, box: Sequence[int]) -> np.ndarray:
        """Returns the boolean mask within `box` (left, top, right, bottom), at image resolution."""
        left, top = np.maximum(box, self.box)[:2].tolist()
        right, bottom = np.minimum(box, self.box)[2:].tolist()
        mask = np.zeros((box[3] - box[1], box[2] - box[0]), bool)
        if left >= right or top >= bottom:
            return mask
        start_x, start_y, end_x, end_y = self.bounds
        row_count, column_count = self.margins.shape
        source_box = (
            _convert_to_cells(left, start_x, end_x, column_count),
            _convert_to_cells(top, start_y, end_y, row_count),
            _convert_to_cells(right, start_x, end_x, column_count),
            _convert_to_cells(bottom, start_y, end_y, row_count),
        )
        margins = Image.fromarray(self.margins).resize(
            (right - left, bottom - top), Image.Resampling.BILINEAR, source_box
        )
        window = slice(top - box[1], bottom - box[1]), slice(left - box[0], right - box[0])
        mask[window] = np.asarray(margins) > _MARGIN_THRESHOLD
        return mask


def extract_tile_masks(
    tile: Tile, slots: SlotMasks, image_shape: Sequence[int], confidence_threshold: float
) -> list[TileMask]:
    """Crops the mask of each object of one forward pass.

    Args:
        tile: The region that the pass covered.
        slots: Its output for one image.
        image_shape: The height and width of the whole image.
        confidence_threshold: Objects from this confidence on compete for pixels. The others
            compete only with the background, and so keep their whole masks.
    """
    logits = slots.logits
    is_confident = torch.zeros(len(logits), dtype=torch.bool)
    is_confident[slots.list_confident_slots(confidence_threshold)] = True
    padded_logits = F.pad(logits[is_confident], (0, 0, 0, 0, 0, 1), value=DROPPED_LOGIT)
    best_logits, second_logits = padded_logits.topk(2, 0).values
    competing_logits = torch.where(logits == best_logits, second_logits, best_logits)
    competing_logits[~is_confident] = logits[0]
    levels = _MARGIN_THRESHOLD + 1.5 + _LEVELS_PER_LOGIT * (logits - competing_logits)
    margins = levels.clamp_(0, 255).byte().numpy()

    (left, top, right, bottom), (row_count, column_count) = tile.box, margins.shape[1:]
    is_inside = margins > _MARGIN_THRESHOLD
    used_rows, used_columns = is_inside.any(2), is_inside.any(1)
    tile_masks = []
    for slot in range(1, len(margins)):
        if not used_rows[slot].any():
            continue
        cut_edges = [
            (axis, end)
            for axis, is_used in enumerate([used_columns[slot], used_rows[slot]])
            for end in (0, 1)
            if is_used[-end] and tile.box[axis + 2 * end] != end * image_shape[1 - axis]
        ]
        rows, columns = _find_padded_range(used_rows[slot]), _find_padded_range(used_columns[slot])
        bounds = (
            left + (right - left) * columns.start / column_count,
            top + (bottom - top) * rows.start / row_count,
            left + (right - left) * columns.stop / column_count,
            top + (bottom - top) * rows.stop / row_count,
        )
        confidence, embedding = float(slots.confidences[slot]), slots.embeddings[slot].numpy()
        cropped_margins = margins[slot, rows, columns].copy()
        tile_masks.append(TileMask(cropped_margins, bounds, confidence, embedding, tile, cut_edges))
    return tile_masks


def convert_label_map(
    tile: Tile, slots: SlotMasks, labels: Labels, slot_indices: list[int]
) -> list[TileMask]:
    """Turns a label map of the whole image into tile masks.

    Args:
        tile: The tile of the global pass.
        slots: Its output, which gives the confidences and embeddings.
        labels: Of shape (height, width). Label `n` stands for slot `slot_indices[n]`.
        slot_indices: The slot of each label.
    """
    tile_masks = []
    for label, window in find_object_windows(labels).items():
        (rows, columns), slot = window, slot_indices[label]
        margins = (labels[window] == label) * np.uint8(255)
        bounds = columns.start, rows.start, columns.stop, rows.stop
        confidence, embedding = float(slots.confidences[slot]), slots.embeddings[slot].numpy()
        tile_masks.append(TileMask(margins, bounds, confidence, embedding, tile, []))
    return tile_masks


def _convert_to_cells(position: int, start: float, end: float, cell_count: int) -> float:
    return min(max(0, (position - start) / (end - start)), 1) * cell_count


def _find_padded_range(is_used: np.ndarray) -> slice:
    """Returns the range of the true values, padded so that the boundary can be interpolated."""
    start, stop = int(is_used.argmax()), len(is_used) - int(is_used[::-1].argmax())
    return slice(max(0, start - _PADDING_CELLS), min(len(is_used), stop + _PADDING_CELLS))
