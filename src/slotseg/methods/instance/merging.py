"""Merges the masks of all tiles and levels into one label map, without duplicates."""

import math
from collections.abc import Sequence
from functools import reduce
from statistics import mean
from typing import NamedTuple

import numpy as np
from pydantic import Field
from scipy import ndimage
from scipy.cluster.hierarchy import DisjointSet

from slotseg.core.concurrency import MAX_BUFFERED_BYTES
from slotseg.core.config import Config
from slotseg.core.regions import find_object_windows
from slotseg.core.segmentation import Prediction, Proposal, compute_box, crop_to_box
from slotseg.core.types import Labels, Pixels
from slotseg.methods.instance.nms import MAX_SIZE_RATIO, GroupingConfig, SlotMasks
from slotseg.methods.instance.tile_masks import TileMask
from slotseg.methods.instance.tiling import find_overlaps

# Low-confidence objects and overlapping proposals fill an image up to COCO's limit.
_MAX_DETECTIONS = 100
_MIN_WHOLE_CONFIDENCE = 0.3
_MAX_HOLE_COLOR_DIFFERENCE = 12


class MergeConfig(Config):
    """How masks of different tiles and levels are combined. Weights multiply a mask's odds."""

    min_visible_fraction: float = Field(0.6, gt=0, le=1)
    """The fraction of its mask that an object needs to itself, or else it is only a proposal."""
    proposal_iou_threshold: float = Field(0.7, gt=0, le=1)
    """From this IoU on, the less confident of two proposals is dropped."""
    stitch_iou_threshold: float = Field(0.5, gt=0, le=1)
    """Two cut masks are one object if they have this IoU where their tiles overlap."""
    stitch_weight: float = Field(0.25, gt=0, le=1)
    """The weight of a stitched object, per tile of its length."""
    untriggered_weight: float = Field(0.8, gt=0, le=1)
    """The weight of each further level, if the global pass saw no need for tiles."""
    min_whole_to_part_ratio: float = Field(2.5, ge=1)
    """The ratio of box areas from which a mask inside a coarser level's mask is a part of it."""
    part_penalty_power: float = Field(0.6, ge=0)
    """A part's weight is one minus the confidence of the whole, raised to this power."""


class Candidate(NamedTuple):
    """A possible object, made of one tile mask or of several that were stitched."""

    confidence: float
    tile_masks: list[TileMask]

    @property
    def box(self) -> tuple[int, int, int, int]:
        """Its left, top, right and bottom in image pixels, with some padding."""
        lefts, tops, rights, bottoms = zip(*(part.box for part in self.tile_masks), strict=True)
        return min(lefts), min(tops), max(rights), max(bottoms)

    def has_diameter(self, diameter: float) -> bool:
        """Whether the disc of its area is within `MAX_SIZE_RATIO` of `diameter`."""
        own_diameter = 2 * math.sqrt(sum(part.area for part in self.tile_masks) / math.pi)
        return diameter / MAX_SIZE_RATIO <= own_diameter <= diameter * MAX_SIZE_RATIO

    def scale_odds(self, weight: float) -> "Candidate":
        """Returns a copy whose confidence has its odds multiplied by `weight`."""
        numerator = weight * self.confidence
        return self._replace(confidence=numerator / (numerator + 1 - self.confidence))

    def render_mask(self, box: Sequence[int]) -> np.ndarray:
        """Returns the boolean mask within `box` (left, top, right, bottom)."""
        return reduce(np.logical_or, (part.render_mask(box) for part in self.tile_masks))

    def to_proposal(self) -> Proposal | None:
        """Returns the mask at image resolution with a tight box, or None if it is empty."""
        box = self.box
        embedding = self.tile_masks[0].embedding
        return crop_proposal(self.render_mask(box), box[:2], self.confidence, embedding)


def crop_proposal(
    mask: np.ndarray, origin: Sequence[int], confidence: float, embedding: np.ndarray
) -> Proposal | None:
    """Crops a boolean `mask`, whose corner is at `origin` (x, y), to its tight box.

    Returns:
        A proposal with the given `confidence` and `embedding`, or None if `mask` is empty.
    """
    if not mask.any():
        return None
    left, top, width, height = box = compute_box(mask)
    mask, box = crop_to_box(mask, box), (origin[0] + left, origin[1] + top, width, height)
    return Proposal(box, mask, confidence, embedding)


def collect_candidates(
    levels: list[list[TileMask]],
    level_weight: float,
    config: MergeConfig,
    diameter: float | None = None,
) -> list[Candidate]:
    """Stitches each level's masks, and penalises likely parts of a coarser level's objects.

    Args:
        levels: The tile masks of each level, the coarsest first.
        level_weight: The weight of each level relative to the one before.
        config: The thresholds.
        diameter: If given, only candidates of about this diameter in pixels are kept.
    """
    candidates: list[Candidate] = []
    for level_index, tile_masks in enumerate(levels):
        wholes = [whole for whole in candidates if whole.confidence >= _MIN_WHOLE_CONFIDENCE]
        boxes = np.array([whole.box for whole in wholes]).reshape(-1, 4)
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
        for candidate in stitch_tile_masks(tile_masks, config):
            if diameter and not candidate.has_diameter(diameter):
                continue
            left, top, right, bottom = box = candidate.box
            is_larger = areas >= config.min_whole_to_part_ratio * (right - left) * (bottom - top)
            indices = np.flatnonzero(is_larger & find_overlaps(boxes, box)).tolist()
            probability = _compute_part_probability(candidate, [wholes[i] for i in indices])
            weight = level_weight**level_index * float(1 - probability) ** config.part_penalty_power
            candidates.append(candidate.scale_odds(weight))
    return candidates


def _compute_part_probability(candidate: Candidate, wholes: list[Candidate]) -> float:
    box = candidate.box
    if not wholes or not (mask := candidate.render_mask(box)).any():
        return 0.0
    return max(whole.confidence * whole.render_mask(box)[mask].mean() for whole in wholes)


def stitch_tile_masks(tile_masks: list[TileMask], config: MergeConfig) -> list[Candidate]:
    """Joins the masks of one level that continue across tile boundaries.

    A cut mask that continues in no other tile is dropped: its object is whole in another tile.

    Args:
        tile_masks: The masks of all tiles of one level.
        config: The thresholds.
    """
    cut_masks = [tile_mask for tile_mask in tile_masks if tile_mask.cut_edges]
    boxes = np.array([tile_mask.box for tile_mask in cut_masks])
    groups = DisjointSet(range(len(cut_masks)))
    for index, tile_mask in enumerate(cut_masks):
        for other in np.flatnonzero(find_overlaps(boxes[:index], tile_mask.box)).tolist():
            if _compute_overlap_iou(tile_mask, cut_masks[other]) >= config.stitch_iou_threshold:
                groups.merge(index, other)
    candidates = [Candidate(part.confidence, [part]) for part in tile_masks if not part.cut_edges]
    for indices in groups.subsets():
        parts = [cut_masks[index] for index in sorted(indices)]
        stitched = Candidate(mean(part.confidence for part in parts), parts)
        if len(parts) > 1 and all(_is_continued(part, stitched) for part in parts):
            length_in_tiles = _get_longest_side(stitched.box) / _get_longest_side(parts[0].tile.box)
            candidates.append(stitched.scale_odds(config.stitch_weight**length_in_tiles))
    return candidates


def _get_longest_side(box: Sequence[int]) -> int:
    return max(box[2] - box[0], box[3] - box[1])


def _is_continued(tile_mask: TileMask, stitched: Candidate) -> bool:
    """Whether `stitched` continues past each boundary that cuts `tile_mask`."""

    def render_line(axis: int, position: int) -> np.ndarray:
        box = list(tile_mask.box)
        box[axis], box[axis + 2] = position, position + 1
        return stitched.render_mask(box)

    for axis, end in tile_mask.cut_edges:
        last_position = tile_mask.tile.box[axis + 2 * end] - end
        inner_line = render_line(axis, last_position)
        outer_line = render_line(axis, last_position + (1 if end else -1))
        if outer_line[inner_line].sum() < inner_line.sum() / 2:
            return False
    return True


def _compute_overlap_iou(first: TileMask, second: TileMask) -> float:
    """Returns the IoU of two masks within the region that both their tiles cover."""
    if first.tile == second.tile:
        return 0
    tiles, boxes = np.array([first.tile.box, second.tile.box]), np.array([first.box, second.box])
    start = np.maximum(tiles[:, :2].max(0), boxes[:, :2].min(0))
    end = np.minimum(tiles[:, 2:].min(0), boxes[:, 2:].max(0)).clip(start)
    region = [*start.tolist(), *end.tolist()]
    first_mask, second_mask = first.render_mask(region), second.render_mask(region)
    union = int(np.count_nonzero(first_mask | second_mask))
    return np.count_nonzero(first_mask & second_mask) / max(1, union)


def merge_candidates(
    candidates: list[Candidate],
    global_slots: SlotMasks,
    image_shape: Sequence[int],
    config: MergeConfig,
    grouping: GroupingConfig,
) -> Prediction:
    """Paints the candidates into one slot map, in order of decreasing confidence.

    Args:
        candidates: The candidates of all levels.
        global_slots: The output of the global pass, which describes the background.
        image_shape: The height and width of the slot map.
        config: The overlap thresholds.
        grouping: The confidence thresholds and the slot count.
    """
    candidates = sorted(candidates, key=lambda candidate: -candidate.confidence)
    if not grouping.slots:
        candidates = [each for each in candidates if each.confidence >= grouping.confidence]
    slot_map = np.zeros(image_shape, np.min_scalar_type(len(candidates)))
    embeddings = [global_slots.embeddings[0].numpy()]
    confidences = [float(global_slots.confidences[0])]
    accepted: list[Proposal] = []
    proposals: list[Proposal] = []
    for candidate in candidates:
        is_full = len(embeddings) + len(proposals) > _MAX_DETECTIONS
        is_low_confidence = candidate.confidence < grouping.high_confidence_threshold
        if len(embeddings) == grouping.slots or (is_full and is_low_confidence):
            break
        if (proposal := candidate.to_proposal()) is None:
            continue
        window = crop_to_box(slot_map, proposal.box)
        visible_mask = proposal.mask & (window == 0)
        min_visible_area = config.min_visible_fraction * np.count_nonzero(proposal.mask)
        has_capacity = (
            grouping.outputs_alternatives
            and not is_full
            and sum(other.mask.size for other in accepted) < MAX_BUFFERED_BYTES
        )
        if np.count_nonzero(visible_mask) >= min_visible_area:
            window[visible_mask] = len(embeddings)
            embeddings.append(proposal.vector)
            confidences.append(proposal.confidence)
        elif has_capacity and all(
            _compute_mask_iou(proposal, other) < config.proposal_iou_threshold for other in accepted
        ):
            # This factor ranks it below every high-confidence object.
            confidence = proposal.confidence * grouping.high_confidence_threshold
            proposals.append(proposal._replace(confidence=confidence))
        else:
            continue
        if has_capacity:
            accepted.append(proposal)
    del proposals[max(0, _MAX_DETECTIONS + 1 - len(embeddings)) :]
    proposals = [proposal for proposal in proposals if proposal.confidence >= grouping.confidence]
    return Prediction(slot_map, np.stack(embeddings), np.array(confidences), 0, proposals)


def absorb_enclosed_objects(slot_map: Labels, pixels: Pixels, max_diameter: float) -> None:
    """Fills the holes that smaller objects leave in the object that they lie on, in place.

    A hole with the colour of the object's surroundings is a real one, and stays.

    Args:
        slot_map: Of shape (height, width), with 0 as the background.
        pixels: The image, of shape (height, width, 3).
        max_diameter: Holes with a larger equivalent diameter stay too.
    """
    max_area = math.pi * (max_diameter / 2) ** 2
    for slot, window in find_object_windows(slot_map).items():
        labels, colors = slot_map[window], pixels[window]
        is_enclosed = ndimage.binary_fill_holes(labels == slot)
        holes, hole_count = ndimage.label(is_enclosed & (labels == 0))
        surroundings = colors[~is_enclosed]
        outer_color = np.median(surroundings, 0) if hole_count and len(surroundings) else np.inf
        for label, hole_window in find_object_windows(holes).items():
            hole = holes[hole_window] == label
            difference = np.abs(np.median(colors[hole_window][hole], 0) - outer_color).max()
            if hole.sum() <= max_area and difference > _MAX_HOLE_COLOR_DIFFERENCE:
                labels[hole_window][hole] = slot


def _compute_mask_iou(first: Proposal, second: Proposal) -> float:
    left, top = max(first.box[0], second.box[0]), max(first.box[1], second.box[1])
    right = min(first.box[0] + first.box[2], second.box[0] + second.box[2])
    bottom = min(first.box[1] + first.box[3], second.box[1] + second.box[3])
    if left >= right or top >= bottom:
        return 0
    first_mask, second_mask = (
        crop_to_box(part.mask, (left - part.box[0], top - part.box[1], right - left, bottom - top))
        for part in (first, second)
    )
    intersection = np.count_nonzero(first_mask & second_mask)
    union = np.count_nonzero(first.mask) + np.count_nonzero(second.mask) - intersection
    return intersection / union
