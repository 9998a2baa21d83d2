"""Mask NMS: reduces the patch proposals of one or more views to one slot for each object."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from pydantic import Field, PositiveFloat
from torch import Tensor

from slotseg.core.config import Config
from slotseg.core.types import MAX_SLOTS, Masks
from slotseg.methods.instance.head import AuxiliaryOutputs, PatchProposals

DROPPED_LOGIT = -1e4
"""A mask logit that never wins an argmax."""
MAX_SIZE_RATIO = 2.5
"""An object matches a requested diameter if neither exceeds the other by more than this factor."""
_EPSILON = 1e-6
# Slot indices of one forward pass must fit a byte. Larger crowds are found in tiles.
_MAX_OBJECTS = 254


class GroupingConfig(Config):
    """How proposals are scored, suppressed and turned into slots."""

    slots: int | None = Field(None, ge=2, le=MAX_SLOTS)
    """A fixed number of segments, background included. By default it adapts to each image."""
    confidence: float = Field(0.35, gt=0, le=1)
    """Without `slots`, objects below this confidence are left in the background."""
    high_confidence_threshold: float = Field(0.35, ge=0, le=1)
    """Objects below this confidence get only the pixels that those above it leave."""
    merge_iou_threshold: float = 0.6
    """Proposals above this IoU with a selected proposal are averaged into its mask."""
    nms_iou_threshold: float = 0.4
    """Proposals from this IoU with a selected proposal on are suppressed."""
    max_border_fraction: float = 0.6
    """A proposal that covers a larger fraction of the image border is background."""
    logit_clamp: float = 8.0
    """The bound on each view's mask logits before the views are averaged."""
    background_logit: float = -0.6
    """The mask logit that an object must exceed to take a pixel."""
    objectness_weight: float = 0.0
    """What the background logit loses per unit of objectness probability."""
    background_logit_offset: float = 2.2
    """What the background logit loses when `slots` is fixed."""
    alternative_weight: float = Field(0.02, ge=0, le=1)
    """The score factor of a suppressed proposal, when `confidence` is low enough to output it."""
    iou_power: float = Field(1.5, ge=0)
    """The exponent of the predicted IoU in a proposal's score."""
    prior_weight: float = Field(2.0, ge=0)
    """What a score's logit gains per standard deviation along the objectness prior."""
    min_prior_score: float = -1.0
    """The lower bound of that projection, in standard deviations."""
    truncation_penalty: float = Field(0.25, gt=0, le=1)
    """Without `slots`, the odds factor of a mask that reaches two sides of the image."""
    calibration: tuple[PositiveFloat, float] = (0.9, 1.9)
    """The slope and offset that map the logit of a score to the logit of its confidence."""

    @property
    def outputs_alternatives(self) -> bool:
        """Whether low-confidence masks that overlap other objects are part of the output."""
        return not self.slots and self.confidence < self.high_confidence_threshold


class ViewProposals(NamedTuple):
    """The proposals of one test-time view, and whether its image was mirrored."""

    proposals: PatchProposals
    is_mirrored: bool


class SizeQuery(NamedTuple):
    """The object diameter that a user asks for."""

    diameters: Float[Tensor, " batch"]
    """In patches of the largest view."""
    keeps_larger: bool = False
    """Whether larger objects are selected too, so that the caller can search inside them."""


class SlotMasks(NamedTuple):
    """The objects of one forward pass. Slot 0 is the background; a confidence of 0 is padding."""

    logits: Masks
    confidences: Float[Tensor, "batch slots"]
    embeddings: Float[Tensor, "batch slots channels"]
    auxiliary: AuxiliaryOutputs | None = None
    """Of the largest view."""

    def select_image(self, index: int) -> "SlotMasks":
        """Returns the slots of image `index`, without the batch axis and without padding."""
        slots = [0, *(self.confidences[index, 1:].nonzero()[:, 0] + 1).tolist()]
        auxiliary = self.auxiliary and AuxiliaryOutputs(*(part[index] for part in self.auxiliary))
        return SlotMasks(
            self.logits[index, slots],
            self.confidences[index, slots],
            self.embeddings[index, slots],
            auxiliary,
        )

    def list_confident_slots(self, threshold: float) -> list[int]:
        """Returns slot 0 and the slots of one image whose confidence is at least `threshold`."""
        return [0, *((self.confidences[1:] >= threshold).nonzero()[:, 0] + 1).tolist()]


class AveragedProposals:
    """The proposals of several views, averaged on the patch grid of the largest one.

    Args:
        views: Proposals for the same images. The last view is the largest and is not mirrored.

    Attributes:
        reference: The proposals of the last view.
        objectness: Probabilities of shape (batch, proposals).
        masks: Probabilities of shape (batch, proposals, patches), one proposal for each patch.
        predicted_ious: Of shape (batch, proposals), or 1 if the head predicts none.
    """

    def __init__(self, views: Sequence[ViewProposals]) -> None:
        self.reference = views[-1].proposals
        self._views = [_AlignedView(view, self.reference.grid_size) for view in views]
        self.objectness = _average_views([view.compute_objectness() for view in self._views])
        self.masks = _average_views([view.compute_patch_masks() for view in self._views])
        self.predicted_ious = _average_views([view.predict_ious() for view in self._views])

    def compute_log_size_ratios(self, diameters: Tensor) -> Tensor:
        """Returns the log of each proposal's diameter over `diameters` (batch,), in patches."""
        proposal_diameters = 2 * ((self.masks.sum(2) + _EPSILON) / math.pi).sqrt()
        return (proposal_diameters / diameters[:, None]).log()

    def decode_masks(self, weights: Tensor, logit_clamp: float) -> Tensor:
        """Returns the mask logits of `weights` (batch, objects, proposals) over the proposals."""
        size = self.reference.mask_features.shape[2:]
        logits = [view.decode_masks(weights, size) for view in self._views]
        return _average_views([item.clamp(-logit_clamp, logit_clamp) for item in logits])


def select_objects(
    views: Sequence[ViewProposals],
    config: GroupingConfig,
    slot_count: int | None = None,
    query: SizeQuery | None = None,
) -> SlotMasks:
    """Averages the proposals of all views, runs mask NMS, and decodes the selected masks.

    Args:
        views: Proposals for the same images. The last view is the largest and is not mirrored.
        config: The thresholds.
        slot_count: Pads the output to this many slots, so that its shape is static.
        query: Restricts the selection to matching proposals.

    Returns:
        Slots whose logits have the resolution of the last view's mask features.
    """
    proposals = AveragedProposals(views)
    base_scores = proposals.objectness * proposals.predicted_ious**config.iou_power
    overlaps, scores = score_proposals(proposals.masks, base_scores)
    scores = scale_odds(scores, _compute_prior_odds(proposals.masks, proposals.reference, config))
    if query:
        log_ratios = proposals.compute_log_size_ratios(query.diameters)
        if query.keeps_larger:
            log_ratios = log_ratios.clamp_max(0)
        scores = scores * (log_ratios.abs() <= math.log(MAX_SIZE_RATIO))
    return select_scored_objects(proposals, overlaps, scores, config, slot_count)


def select_scored_objects(
    proposals: AveragedProposals,
    overlaps: Tensor,
    scores: Tensor,
    config: GroupingConfig,
    slot_count: int | None = None,
) -> SlotMasks:
    """Runs mask NMS on scored proposals, and decodes the selected masks.

    Args:
        proposals: The proposals of a batch of images.
        overlaps: Their IoU matrix, of shape (batch, proposals, proposals).
        scores: Of shape (batch, proposals).
        config: The thresholds.
        slot_count: Pads the output to this many slots.
    """
    masks, reference = proposals.masks, proposals.reference
    grid_size, mask_size = reference.grid_size, reference.mask_features.shape[2:]
    is_background = _compute_border_fractions(masks, grid_size) > config.max_border_fraction
    weights, confidences = run_mask_nms(
        masks, overlaps, scores, is_background, config, slot_count or config.slots
    )

    logits = proposals.decode_masks(weights, config.logit_clamp)
    objectness = _resize_maps(proposals.objectness.unflatten(1, grid_size)[:, None], mask_size)
    background_logits = config.background_logit - config.objectness_weight * objectness
    if config.slots:
        background_logits = background_logits - config.background_logit_offset
        keep_mask = confidences >= _EPSILON**2
    else:
        keep_mask = confidences >= config.confidence
        is_confident = keep_mask & (confidences >= config.high_confidence_threshold)
        has_support = _has_support(_mask_dropped_slots(logits, is_confident), background_logits)
        keep_mask = keep_mask & (~is_confident | has_support)
    logits = torch.cat([background_logits, _mask_dropped_slots(logits, keep_mask)], 1)

    pooling_weights = _resize_maps(logits.softmax(1), grid_size, "area").flatten(2)
    pooling_weights = F.normalize(pooling_weights, p=1, dim=2)
    patch_objectness = _resize_maps(objectness, grid_size, "area").flatten(1)
    background_confidence = 1 - (pooling_weights[:, 0] * patch_objectness).sum(1, True)
    return SlotMasks(
        logits=logits,
        confidences=torch.cat([background_confidence, confidences * keep_mask], 1),
        embeddings=F.normalize(pooling_weights @ reference.features.float(), dim=2),
        auxiliary=reference.auxiliary,
    )


def score_proposals(masks: Tensor, base_scores: Tensor) -> tuple[Tensor, Tensor]:
    """Scores each proposal by its sharpness and by the agreement of the patches that it covers.

    Args:
        masks: Probabilities of shape (batch, proposals, patches), one proposal for each patch.
        base_scores: Factors of shape (batch, proposals).

    Returns:
        The soft IoU matrix (batch, proposals, proposals) and the scores (batch, proposals).
    """
    intersections = masks @ masks.mT
    areas = masks.sum(2) + _EPSILON
    square_sums = masks.square().sum(2)
    unions = square_sums[:, None] + square_sums[:, :, None] - intersections + _EPSILON
    overlaps = intersections / unions
    return overlaps, base_scores * square_sums * (overlaps * masks).sum(2) / areas.square()


def scale_odds(scores: Tensor, factors: Tensor | float) -> Tensor:
    """Multiplies the odds of `scores`, which lie between 0 and 1, by `factors`."""
    return factors * scores / (1 + (factors - 1) * scores.clamp_max(1))


def calibrate_scores(scores: Tensor, config: GroupingConfig) -> Tensor:
    """Maps proposal scores to the probability that the mask matches an object at IoU 0.5."""
    slope, offset = config.calibration
    return (slope * scores.clamp_max(1 - _EPSILON).logit() + offset).sigmoid()


def run_mask_nms(
    masks: Tensor,
    overlaps: Tensor,
    scores: Tensor,
    is_background: Tensor,
    config: GroupingConfig,
    slot_count: int | None,
) -> tuple[Tensor, Tensor]:
    """Greedily selects the best unsuppressed proposal, with the proposals that agree with it.

    Args:
        masks: Probabilities of shape (batch, proposals, patches), one proposal for each patch.
        overlaps: Their IoU matrix, of shape (batch, proposals, proposals).
        scores: Of shape (batch, proposals).
        is_background: Booleans of shape (batch, proposals).
        config: The thresholds.
        slot_count: Selects exactly `slot_count - 1` objects. With None, selection stops at
            `config.confidence`.

    Returns:
        Each object's weights over the proposals (batch, objects, proposals), which sum to 1,
        and its confidence (batch, objects).
    """

    def compute_uncovered(proposal_weights: Tensor) -> Tensor:
        return (1.5 - 2 * (proposal_weights[:, None] @ masks)[:, 0]).clamp(0, 1)

    areas = masks.sum(2) + _EPSILON
    background_overlaps = (overlaps * is_background[:, None]).amax(2)
    background = (background_overlaps >= config.nms_iou_threshold).float()
    available = (1 - background) * compute_uncovered(F.normalize(background, p=1, dim=1))
    unmerged = torch.ones_like(available)
    has_alternatives = config.outputs_alternatives and not slot_count
    alternative_weight = config.alternative_weight if has_alternatives else 0.0
    weights: list[Tensor] = []
    confidences: list[Tensor] = []
    for _ in range(slot_count - 1 if slot_count else _MAX_OBJECTS):
        available_fractions = (available[:, None] @ masks.mT)[:, 0] / areas
        min_factors = alternative_weight * unmerged
        factors = (available * available_fractions.square()).maximum(min_factors)
        best_score, best_index = (scores * factors).max(1)
        confidence = calibrate_scores(best_score, config)
        if weights and not slot_count and confidence.max() < config.confidence:
            break
        ious = overlaps.gather(1, best_index[:, None, None].expand(-1, 1, overlaps.shape[2]))[:, 0]
        votes = (ious > config.merge_iou_threshold) * scores * available.maximum(min_factors)
        weights.append(F.normalize(votes, p=1, dim=1, eps=1e-30))
        confidences.append(confidence)
        available = available * compute_uncovered(weights[-1]) * (ious < config.nms_iou_threshold)
        unmerged = unmerged * (ious < config.merge_iou_threshold)
    return torch.stack(weights, 1), torch.stack(confidences, 1)


class _AlignedView:
    """The proposals of one view, resampled to the patch grid of the largest view."""

    def __init__(self, view: ViewProposals, grid_size: tuple[int, int]) -> None:
        self._proposals, self._is_mirrored = view
        self._grid_size = grid_size
        self._affinities = self._proposals.compute_affinities()
        indices = torch.arange(self._affinities.shape[1], device=self._affinities.device)
        index_map = indices.view(1, 1, *self._proposals.grid_size).float()
        self._patch_indices = (
            self._align_maps(index_map, grid_size, "nearest-exact").flatten().long()
        )

    def compute_objectness(self) -> Tensor:
        return self._proposals.objectness.sigmoid()[:, self._patch_indices]

    def predict_ious(self) -> Tensor:
        if self._proposals.auxiliary is None:
            return self._affinities.new_ones(())
        return self._proposals.auxiliary.iou_logits.sigmoid()[:, self._patch_indices]

    def compute_patch_masks(self) -> Tensor:
        logits = self._affinities.unflatten(2, self._proposals.grid_size)
        masks = self._align_maps(logits, self._grid_size).sigmoid().flatten(2)
        return masks.index_select(1, self._patch_indices)

    def decode_masks(self, weights: Tensor, size: Sequence[int]) -> Tensor:
        affinities = weights @ self._affinities.index_select(1, self._patch_indices)
        kernels = weights @ self._proposals.kernels.index_select(1, self._patch_indices)
        return self._align_maps(self._proposals.decode_masks(affinities, kernels), size)

    def _align_maps(self, maps: Tensor, size: Sequence[int], mode: str = "bilinear") -> Tensor:
        return _resize_maps(maps.flip(3) if self._is_mirrored else maps, size, mode)


def _mask_dropped_slots(logits: Tensor, keep_mask: Tensor) -> Tensor:
    return logits.masked_fill(~keep_mask[..., None, None], DROPPED_LOGIT)


def _has_support(logits: Tensor, background_logits: Tensor) -> Tensor:
    """Whether each slot's mean probability exceeds 0.5 on the pixels that it wins.

    A slot that fails has only won slivers along the boundaries of other slots.
    """
    is_winner = logits >= logits.amax(1, keepdim=True).maximum(background_logits)
    return (is_winner * (logits.sigmoid() - 0.5)).sum((2, 3)) > 0


def _compute_border_fractions(masks: Tensor, grid_size: tuple[int, int]) -> Tensor:
    interior = masks.new_zeros(grid_size[0] - 2, grid_size[1] - 2)
    border = F.pad(interior, (1, 1, 1, 1), value=1).flatten()
    # OpenVINO cannot load a matrix-vector product, so the border is a column matrix.
    return ((masks > 0.5).float() @ border[:, None])[..., 0] / border.sum()


def _count_touched_sides(masks: Tensor, grid_size: tuple[int, int]) -> Tensor:
    maps = masks.unflatten(2, grid_size)
    sides = maps[:, :, 0], maps[:, :, -1], maps[..., 0], maps[..., -1]
    return torch.stack([side.amax(2) > 0.5 for side in sides]).sum(0)


def _compute_prior_odds(masks: Tensor, proposals: PatchProposals, config: GroupingConfig) -> Tensor:
    """Returns each proposal's odds factor from the truncation penalty and the objectness prior."""
    is_truncated = _count_touched_sides(masks, proposals.grid_size) > 1
    odds = (1.0 if config.slots else config.truncation_penalty) ** is_truncated.float()
    if proposals.prior is None or not config.prior_weight:
        return odds
    embeddings = F.normalize(masks @ proposals.prior.features.float(), dim=2)
    projections = (embeddings @ proposals.prior.direction.float()[:, None])[..., 0]
    return (config.prior_weight * projections.clamp_min(config.min_prior_score)).exp() * odds


def _average_views(values: list[Tensor]) -> Tensor:
    return values[0] if len(values) == 1 else sum(values[1:], values[0]) / len(values)


def _resize_maps(maps: Tensor, size: Sequence[int], mode: str = "bilinear") -> Tensor:
    return maps if maps.shape[2:] == size else F.interpolate(maps, tuple(size), mode=mode)
