"""Finds the objects that resemble examples: proposes masks at their scale, refines, and ranks."""

import base64
import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import expit

from slotseg.core.segmentation import Box, Prediction, Proposal, crop_to_box
from slotseg.core.types import Pixels
from slotseg.methods.instance.config import ExampleObject, InferenceConfig
from slotseg.methods.instance.embeddings import ImageCrop
from slotseg.methods.instance.encoded_tile import EncodedTile
from slotseg.methods.instance.head import PatchProposals, compute_patch_centers
from slotseg.methods.instance.merging import Candidate, crop_proposal
from slotseg.methods.instance.model import InstanceModel
from slotseg.methods.instance.nms import (
    MAX_SIZE_RATIO,
    AveragedProposals,
    GroupingConfig,
    SlotMasks,
    ViewProposals,
    scale_odds,
    score_proposals,
    select_scored_objects,
)
from slotseg.methods.instance.refiner.inference import RefinerRequest, predict_logits
from slotseg.methods.instance.refiner.network import MaskRefiner
from slotseg.methods.instance.template_matching import (
    TEMPLATE_SIZE,
    CorrelationMap,
    TemplateMatcher,
    compute_template_stride,
    extract_template,
)
from slotseg.methods.instance.tile_masks import extract_tile_masks
from slotseg.methods.instance.tiling import Tile, split_into_tiles

_EXAMPLE_PATCHES = 3.5
_MIN_STRIDE = 1.75
_TILE_SIZE = 24
_MAX_OVERLAP = 8
_CONTEXT_PATCHES = 12
_MIN_CORRELATION = 0.25
_MAX_PEAKS = 120
_MAX_TEMPLATE_MASKS = 40
_MIN_SIMILARITY = 0.35
_CERTAIN_LOGIT = 2
_MIN_VISIBLE_FRACTION = 0.7
_PROPOSAL_SIMILARITY = 0.6
_SIMILARITY_TEMPERATURE = 0.06
_LOG_SIZE_STD = 0.4
_OBJECTNESS_POWER = 0.2
_PROPOSAL_ODDS = 2.0
_BOX_RADIUS = 0.65
_MAX_BOX_RATIO = 1.7
_HEAD_GROUPING = GroupingConfig(confidence=0.05, high_confidence_threshold=0.05)


class MatchEvidence(NamedTuple):
    """How well one refined mask matches an example."""

    similarity: float
    """The cosine of their embeddings."""
    surround_similarity: float
    """The same for the mask's surroundings, which is high for a fragment of a larger object."""
    correlation: float
    """The NCC of the example's template at the mask's centre."""
    size_error: float
    """The absolute log ratio of their diameters."""
    sharpness: float
    """The refiner's certainty: the area above a high logit, over that above a low one."""

    def compute_confidence(self) -> float:
        """Returns a logistic function of the fields, from 0 to 1."""
        return float(expit(np.dot(self, _EVIDENCE_WEIGHTS) + _EVIDENCE_BIAS))


_EVIDENCE_WEIGHTS = MatchEvidence(
    similarity=15, surround_similarity=-4, correlation=3.5, size_error=-3, sharpness=5
)
_EVIDENCE_BIAS = -14.0


@torch.inference_mode()
def describe_object(
    model: InstanceModel, pixels: Pixels, box_size: tuple[int, int], proposal: Proposal
) -> ExampleObject:
    """Describes an example. Its embedding is the mean over four rotations.

    Args:
        model: The model that will search for it.
        pixels: The image, of shape (height, width, 3).
        box_size: The width and height of the user's box.
        proposal: The object's mask.
    """
    box, mask, stride = proposal.box, proposal.mask, _compute_stride(box_size)
    crop = ImageCrop.from_box(pixels, box, max(1.2, _CONTEXT_PATCHES * stride / max(box[2:])))
    crop_mask = np.zeros(crop.pixels.shape[:2], bool)
    crop_to_box(crop_mask, (box[0] - crop.left, box[1] - crop.top, *box[2:]))[:] = mask
    embeddings = []
    for turn_count in range(4):
        rotated = np.ascontiguousarray(np.rot90(crop.pixels, turn_count))
        height, width = rotated.shape[:2]
        rows, columns = (min(_TILE_SIZE, max(4, round(n / stride))) for n in (height, width))
        encoded = EncodedTile(model, rotated, Tile((0, 0, width, height), (rows, columns)))
        rotated_mask = np.rot90(crop_mask, turn_count)
        embeddings.append(encoded.embed_mask((0, 0, width, height), rotated_mask))
    template = extract_template(pixels, box, mask, compute_template_stride(box_size))
    return ExampleObject(
        box_size=box_size,
        diameter=_compute_diameter(mask),
        embedding=F.normalize(torch.stack(embeddings).sum(0), dim=0).tolist(),
        template=base64.b64encode(template.tobytes()).decode(),
    )


class ExampleSearch:
    """Segments the objects that resemble one of `config.examples`.

    Args:
        model: A model that was loaded for inference.
        config: The examples, with the confidence threshold or the slot count.
    """

    def __init__(self, model: InstanceModel, config: InferenceConfig) -> None:
        self._model = model
        self._grouping = config.grouping
        self._matchers_by_stride: dict[float, list[_ExampleMatcher]] = {}
        for example in config.examples:
            matchers = self._matchers_by_stride.setdefault(_compute_stride(example.box_size), [])
            matchers.append(_ExampleMatcher(example, model.refiner))

    @torch.inference_mode()
    def predict(self, pixels: Pixels) -> Prediction:
        """Searches every tile of `pixels`, of shape (height, width, 3), at each example's scale."""
        min_confidence = 0 if self._grouping.slots else self._grouping.confidence
        proposals: list[Proposal] = []
        mean_features = []
        for stride, matchers in self._matchers_by_stride.items():
            longest_side = max(max(matcher.example.box_size) for matcher in matchers)
            overlap = min(_MAX_OVERLAP, math.ceil(longest_side / stride) + 1)
            for tile in split_into_tiles(pixels.shape, stride, _TILE_SIZE, overlap):
                encoded = EncodedTile(self._model, pixels, tile)
                mean_features.append(encoded.proposals.features[0].float().mean(0))
                for matcher in matchers:
                    matches = matcher.match_tile(pixels, encoded)
                    proposals += (item for item in matches if item.confidence >= min_confidence)
        background_embedding = F.normalize(torch.stack(mean_features).sum(0), dim=0).numpy()
        return _paint_proposals(proposals, background_embedding, pixels.shape, self._grouping.slots)


class _ExampleMatcher:
    """Proposes and scores masks for one example."""

    def __init__(self, example: ExampleObject, refiner: MaskRefiner) -> None:
        self.example = example
        self._embedding = torch.tensor(example.embedding)
        self._refiner = refiner
        template = np.frombuffer(base64.b64decode(example.template), np.uint8)
        self._template_matcher = TemplateMatcher(
            template.reshape(2, TEMPLATE_SIZE, TEMPLATE_SIZE),
            compute_template_stride(example.box_size),
        )

    def match_tile(self, pixels: Pixels, encoded: EncodedTile) -> Iterator[Proposal]:
        """Yields overlapping masks that lie wholly in the tile, with their confidences."""
        correlation = self._template_matcher.correlate_region(pixels, encoded.tile.box)
        template_masks = self._iterate_template_masks(encoded, correlation, pixels.shape)
        coarse_masks = [
            *self._iterate_head_masks(encoded, pixels.shape),
            *islice(template_masks, _MAX_TEMPLATE_MASKS),
        ]
        requests = [RefinerRequest.from_mask(item.box, item.mask) for item in coarse_masks]
        results = predict_logits(self._refiner, pixels, requests)
        for request, logits in zip(requests, results, strict=True):
            region = request.window.clip_to_image(pixels.shape)
            mask = request.window.restore_logits(logits, region) > 0
            embedding = encoded.embed_mask(region, mask)
            proposal = crop_proposal(mask, region[:2], 0, embedding.numpy())
            if proposal is None or encoded.is_cut(proposal.box, pixels.shape):
                continue
            evidence = MatchEvidence(
                similarity=float(embedding @ self._embedding),
                surround_similarity=self._compute_similarity(encoded, region, ~mask),
                correlation=correlation.get_score(proposal.box),
                size_error=abs(math.log(_compute_diameter(mask) / self.example.diameter)),
                sharpness=_compute_sharpness(logits),
            )
            yield proposal._replace(confidence=evidence.compute_confidence())

    def _iterate_head_masks(self, encoded: EncodedTile, shape: Sequence[int]) -> Iterator[Proposal]:
        diameter = self.example.diameter / encoded.tile.stride
        slots = _select_similar_objects(encoded.proposals, self._embedding, diameter)
        for tile_mask in extract_tile_masks(encoded.tile, slots, shape, confidence_threshold=1):
            if not tile_mask.cut_edges and (proposal := Candidate(0, [tile_mask]).to_proposal()):
                yield proposal

    def _iterate_template_masks(
        self, encoded: EncodedTile, correlation: CorrelationMap, shape: Sequence[int]
    ) -> Iterator[Proposal]:
        matches = self._template_matcher.iterate_matches(correlation, _MIN_CORRELATION)
        for (left, top, _, _), mask in islice(matches, _MAX_PEAKS):
            mask = mask[max(0, -top) : shape[0] - top, max(0, -left) : shape[1] - left]
            proposal = crop_proposal(mask, (max(0, left), max(0, top)), 0, np.zeros(0))
            if (
                proposal
                and not encoded.is_cut(proposal.box, shape)
                and self._compute_similarity(encoded, proposal.box, proposal.mask) > _MIN_SIMILARITY
            ):
                yield proposal

    def _compute_similarity(self, encoded: EncodedTile, box: Box, mask: np.ndarray) -> float:
        return float(encoded.embed_mask(box, mask) @ self._embedding)


def _select_similar_objects(
    proposals: PatchProposals, embedding: torch.Tensor, diameter: float
) -> SlotMasks:
    """Runs mask NMS on one tile, scored by similarity to `embedding` and `diameter` in patches."""
    averaged = AveragedProposals([ViewProposals(_clip_boxes(proposals, diameter), False)])
    similarities = F.normalize(averaged.masks @ proposals.features.float(), dim=2) @ embedding
    appearance_scores = ((similarities - _PROPOSAL_SIMILARITY) / _SIMILARITY_TEMPERATURE).sigmoid()
    log_ratios = averaged.compute_log_size_ratios(torch.tensor([diameter]))
    size_scores = (-(log_ratios / _LOG_SIZE_STD).square() / 2).exp()
    overlaps, scores = score_proposals(averaged.masks, appearance_scores * size_scores)
    scores = scores * (averaged.objectness * averaged.predicted_ious) ** _OBJECTNESS_POWER
    scores = scale_odds(scores, _PROPOSAL_ODDS) * (log_ratios.abs() <= math.log(MAX_SIZE_RATIO))
    return select_scored_objects(averaged, overlaps, scores, _HEAD_GROUPING).select_image(0)


def _clip_boxes(proposals: PatchProposals, diameter: float) -> PatchProposals:
    """Clips oversized predicted boxes to `diameter` in patches, which splits groups of objects."""
    boxes, radius = proposals.boxes, _BOX_RADIUS * diameter
    centers = compute_patch_centers(*proposals.grid_size, boxes.device).repeat(1, 2)
    clipped_boxes = centers + (boxes - centers).clamp(-radius, radius)
    sizes = (boxes[..., 2:] - boxes[..., :2]).prod(2, keepdim=True).sqrt()
    is_oversized = sizes > _MAX_BOX_RATIO * diameter
    return proposals._replace(boxes=torch.where(is_oversized, clipped_boxes, boxes))


def _paint_proposals(
    proposals: list[Proposal],
    background_embedding: np.ndarray,
    image_shape: Sequence[int],
    slot_count: int | None,
) -> Prediction:
    """Paints masks in order of decreasing confidence, and skips those that are covered."""
    slot_map = np.zeros(image_shape[:2], np.min_scalar_type(len(proposals)))
    embeddings, confidences = [background_embedding], [1.0]
    for proposal in sorted(proposals, key=lambda proposal: -proposal.confidence):
        if len(embeddings) == slot_count:
            break
        window = crop_to_box(slot_map, proposal.box)
        visible_mask = proposal.mask & (window == 0)
        if visible_mask.sum() >= _MIN_VISIBLE_FRACTION * proposal.mask.sum():
            window[visible_mask] = len(embeddings)
            embeddings.append(proposal.vector)
            confidences.append(proposal.confidence)
    return Prediction(slot_map, np.stack(embeddings), np.array(confidences), 0)


def _compute_stride(box_size: Sequence[int]) -> float:
    """Rounds the patch stride to half octaves, so that similar examples share their passes."""
    stride = math.sqrt(math.prod(box_size)) / _EXAMPLE_PATCHES
    return max(_MIN_STRIDE, 2 ** (round(2 * math.log2(stride)) / 2))


def _compute_sharpness(logits: np.ndarray) -> float:
    certain_area = int(np.count_nonzero(logits > _CERTAIN_LOGIT))
    possible_area = int(np.count_nonzero(logits > -_CERTAIN_LOGIT))
    return certain_area / max(1, possible_area)


def _compute_diameter(mask: np.ndarray) -> float:
    return 2 * math.sqrt(np.count_nonzero(mask) / math.pi)
