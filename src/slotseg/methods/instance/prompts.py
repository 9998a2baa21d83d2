"""Point and box prompts: the mask of the object that a user points at."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from scipy.special import expit
from torch import Tensor

from slotseg.core.errors import SlotsegError, format_option
from slotseg.core.segmentation import Box, Prediction, Proposal, compute_box, crop_to_box
from slotseg.core.types import Pixels
from slotseg.methods.instance.config import ExampleObject, InferenceConfig
from slotseg.methods.instance.embeddings import embed_object
from slotseg.methods.instance.encoded_tile import EncodedTile
from slotseg.methods.instance.example_search import describe_object
from slotseg.methods.instance.merging import crop_proposal
from slotseg.methods.instance.model import InstanceModel
from slotseg.methods.instance.nms import calibrate_scores, score_proposals
from slotseg.methods.instance.prompt_decoding import (
    compute_containment_logits,
    decode_box,
    decode_point,
)
from slotseg.methods.instance.refiner.crops import CropWindow
from slotseg.methods.instance.refiner.inference import (
    RefinerRequest,
    predict_box_mask,
    predict_logits,
)
from slotseg.methods.instance.tiling import Tile

_TILE_PATCHES = 16
# A click encodes at most this many new tiles of this size, which bounds its latency.
_POINT_LEVEL_COUNT = 3
_POINT_TILE_PATCHES = 11
_MIN_POINT_STRIDE = 4
# A point's coarse mask is resolved to between one and two times this many pixels a patch.
_COARSE_PIXELS_PER_PATCH = 8
_MAX_CACHED_TILES = 256
_MIN_STRIDE = 3
_MIN_OBJECT_PATCHES = 3.5
_MIN_LARGE_OBJECT_PATCHES = 6
_ACCEPTED_CONFIDENCE = 0.5
_CUT_PENALTY = 0.1
_COARSE_POINT_LOGIT = 2.5
_MISS_PENALTY = 0.05


class _PointCandidate(NamedTuple):
    """The head's mask under a point in one tile."""

    encoded: EncodedTile
    request: RefinerRequest
    confidence: float
    rank: float
    """`confidence`, reduced if the mask is poorly resolved or cut by the tile."""


class EncodedImage:
    """Answers prompts on one image from a pyramid of tiles, whose features are cached.

    Level 0 is the whole image. For boxes, each further level halves the patch stride; points have
    at most three further levels. Tiles are encoded when a prompt first needs them.

    Args:
        model: A model that was loaded for inference.
        config: Its calibration and ROI crops.
        pixels: The image, of shape (height, width, 3).
    """

    def __init__(self, model: InstanceModel, config: InferenceConfig, pixels: Pixels) -> None:
        self._model = model
        self._config = config
        self._pixels = pixels
        self._refiner = model.refiner
        self._get_tile = lru_cache(_MAX_CACHED_TILES)(self._encode_tile)
        self._strides = [max(pixels.shape[:2]) / _TILE_PATCHES]
        while self._strides[-1] / 2 >= _MIN_STRIDE:
            self._strides.append(self._strides[-1] / 2)
        self._global_tile = self._locate_tile(0, 0, self._strides[0])

    @torch.inference_mode()
    def predict(
        self, points: Sequence[Sequence[float]] = (), boxes: Sequence[Sequence[float]] = ()
    ) -> list[Proposal]:
        """Segments the object of each prompt. No prompt influences another.

        Args:
            points: The x and y in pixels of a point on each object.
            boxes: The left, top, width and height in pixels of a tight box around each object.

        Returns:
            One non-empty mask for each prompt: those of `points`, then those of `boxes`.

        Raises:
            SlotsegError: If a prompt is malformed or lies outside the image.
        """
        shape = self._pixels.shape
        valid_points = [parse_point(point, shape) for point in points]
        valid_boxes = [parse_box(box, shape, "boxes") for box in boxes]
        # The first prompt of any type pays for the tile that every point needs.
        self._get_tile(self._global_tile)
        proposals = [self._segment_point(x, y) for x, y in valid_points]
        proposals += [self._segment_box(box) for box in valid_boxes]
        if not (roi_crops := self._config.roi_crops):
            return proposals
        return [
            proposal._replace(
                vector=embed_object(
                    self._model, roi_crops, self._pixels, proposal.box, proposal.mask
                )
            )
            for proposal in proposals
        ]

    @torch.inference_mode()
    def describe_example(self, box: Sequence[float]) -> ExampleObject:
        """Describes the object in `box` (left, top, width, height), to search for similar ones.

        Raises:
            SlotsegError: If `box` is malformed or lies outside the image.
        """
        valid_box = parse_box(box, self._pixels.shape, "examples")
        proposal = self._segment_box(valid_box)
        return describe_object(self._model, self._pixels, valid_box[2:], proposal)

    @torch.inference_mode()
    def embed_background(self) -> np.ndarray:
        """Returns the mean feature of the whole image, with the length of an object's embedding."""
        encoded, _ = self._get_tile(self._global_tile)
        mean = encoded.proposals.features[0].float().mean(0)
        return F.normalize(mean.repeat(2 if self._config.roi_crops else 1), dim=0).numpy()

    def _segment_box(self, box: Box) -> Proposal:
        """Refines the head's mask for `box`, within that box."""
        encoded, scores = self._get_tile(self._locate_box_tile(box))
        patch_box = torch.from_numpy(encoded.convert_to_patches(box)).float()
        weights, coarse_logits = decode_box(encoded.proposals, patch_box)
        coarse_logits = coarse_logits + compute_containment_logits(encoded.proposals, patch_box)
        window = CropWindow.from_box(box)
        region = encoded.clip_box(window.clip_to_image(self._pixels.shape))
        levels = (255 * expit(encoded.resize_logits(coarse_logits, region))).astype(np.uint8)
        coarse_mask = window.crop_array(levels, region[:2])
        mask = predict_box_mask(self._refiner, self._pixels, box, coarse_mask)
        return self._build_proposal(encoded, box, mask, self._calibrate_score(weights @ scores))

    def _segment_point(self, x: int, y: int) -> Proposal:
        """Descends the pyramid until the object under the point is confident and well resolved."""
        candidates = []
        for tile in self._iterate_point_tiles(x, y):
            candidates.append(self._decode_point(x, y, tile))
            if candidates[-1].rank >= _ACCEPTED_CONFIDENCE:
                break
        encoded, request, confidence, _ = max(candidates, key=lambda candidate: candidate.rank)
        (logits,) = predict_logits(self._refiner, self._pixels, [request])
        # A point says nothing of the extent, so parts that the head included are favoured.
        logits = logits + np.float32(_COARSE_POINT_LOGIT / 255) * request.coarse_mask
        window = request.window
        point_weights = window.render_point(x, y)
        row, column = np.unravel_index(point_weights.argmax(), point_weights.shape)
        threshold = min(0, logits[row, column] - 1)
        is_object = _select_component(logits, threshold, int(row), int(column))
        margins = np.abs(logits - threshold)
        region = window.clip_to_image(self._pixels.shape)
        mask = window.restore_logits(np.where(is_object, margins, -margins), region) > 0
        mask[y - region[1], x - region[0]] = True
        return self._build_proposal(encoded, region, mask, confidence)

    def _iterate_point_tiles(self, x: int, y: int) -> Iterator[Tile]:
        """Yields the whole image, then tiles around (x, y) whose strides fall geometrically."""
        yield self._global_tile
        stride = self._strides[0]
        ratio = max(2, (stride / _MIN_POINT_STRIDE) ** (1 / _POINT_LEVEL_COUNT))
        for _ in range(_POINT_LEVEL_COUNT):
            stride /= ratio
            if stride < _MIN_STRIDE:
                return
            yield self._locate_tile(x, y, stride, 4, _POINT_TILE_PATCHES)

    def _decode_point(self, x: int, y: int, tile: Tile) -> _PointCandidate:
        """Returns the head's connected mask under the point in `tile`."""
        encoded, scores = self._get_tile(tile)
        column, row = encoded.convert_to_patches((x + 0.5, y + 0.5, 0, 0))[:2].astype(int).tolist()
        patch_index = row * tile.grid_size[1] + column
        weights, coarse_logits = decode_point(encoded.proposals, scores, patch_index)
        left, top, right, bottom = tile.box
        step = max(1, int(tile.stride / _COARSE_PIXELS_PER_PATCH))
        logits = encoded.resize_logits(coarse_logits, (left, top, right - left, bottom - top), step)
        row, column = (y - top) // step, (x - left) // step
        threshold, score = self._config.grouping.background_logit, weights @ scores
        if logits[row, column] <= threshold:
            score = score * _MISS_PENALTY
        mask = _select_component(logits, threshold, row, column)
        cell_box = compute_box(mask)
        request = RefinerRequest.from_mask(cell_box, crop_to_box(mask, cell_box), (x, y))
        window = CropWindow(*(step * np.array(request.window) + 2 * (left, top)).tolist())
        box = tuple((step * np.array(cell_box) + (left, top, 0, 0)).tolist())
        confidence = self._calibrate_score(score)
        rank = confidence * min(1, max(box[2:]) / tile.stride / _MIN_OBJECT_PATCHES)
        if encoded.is_cut(box, self._pixels.shape):
            rank *= _CUT_PENALTY
        return _PointCandidate(encoded, request._replace(window=window), confidence, rank)

    def _calibrate_score(self, score: Tensor) -> float:
        return float(calibrate_scores(score, self._config.grouping))

    def _build_proposal(
        self, encoded: EncodedTile, box: Box, mask: np.ndarray, confidence: float
    ) -> Proposal:
        proposal = crop_proposal(mask, box[:2], confidence, np.zeros(0))
        assert proposal is not None
        return proposal._replace(vector=encoded.embed_mask(proposal.box, proposal.mask).numpy())

    def _locate_box_tile(self, box: Box) -> Tile:
        """Returns a tile that holds `box`, at a finer level unless that enlarges the image."""
        left, top, width, height = box
        coarse_stride, fine_stride = (
            next((s for s in self._strides if s <= max(width, height) / count), self._strides[-1])
            for count in (_MIN_OBJECT_PATCHES, _MIN_LARGE_OBJECT_PATCHES)
        )
        x, y = left + width / 2, top + height / 2
        if coarse_stride > fine_stride >= self._model.backbone.patch_size:
            return self._locate_tile(x, y, fine_stride, steps_per_tile=4)
        return self._locate_tile(x, y, coarse_stride)

    def _locate_tile(
        self,
        x: float,
        y: float,
        stride: float,
        steps_per_tile: int = 2,
        patch_count: int = _TILE_PATCHES,
    ) -> Tile:
        """Returns the tile of the level with `stride` whose centre is nearest to (x, y)."""
        starts, ends, patch_counts = [], [], []
        for position, length in zip((x, y), self._pixels.shape[1::-1], strict=True):
            extent = min(length, round(patch_count * stride))
            step = extent / steps_per_tile
            start = round(round((position - extent / 2) / step) * step)
            start = min(max(0, start), length - extent)
            starts.append(start)
            ends.append(start + extent)
            patch_counts.append(max(4, round(extent / stride)))
        return Tile((starts[0], starts[1], ends[0], ends[1]), (patch_counts[1], patch_counts[0]))

    def _encode_tile(self, tile: Tile) -> tuple[EncodedTile, Tensor]:
        """Returns the proposals of `tile`, and their scores of shape (patches,)."""
        encoded = EncodedTile(self._model, self._pixels, tile)
        proposals = encoded.proposals
        base_scores = proposals.objectness.sigmoid()
        if proposals.auxiliary:
            predicted_ious = proposals.auxiliary.iou_logits.sigmoid()
            base_scores = base_scores * predicted_ious**self._config.grouping.iou_power
        _, scores = score_proposals(proposals.compute_affinities().sigmoid(), base_scores)
        return encoded, scores[0]


def _select_component(logits: np.ndarray, threshold: float, row: int, column: int) -> np.ndarray:
    """Returns the connected mask at (`row`, `column`), lowering `threshold` until it has one."""
    components, _ = ndimage.label(logits > min(threshold, logits[row, column] - 1))
    return components == components[row, column]


def combine_prompt_masks(
    proposals: Sequence[Proposal], background_embedding: np.ndarray, image_shape: Sequence[int]
) -> Prediction:
    """Paints the masks of prompts into one slot map, smaller masks over larger ones.

    Args:
        proposals: The mask of each prompt, which gets the slot of its position, from 1.
        background_embedding: That of slot 0.
        image_shape: The height and width of the slot map.

    Returns:
        A prediction in which every slot keeps a pixel, with the whole masks as its proposals.

    Raises:
        SlotsegError: If a mask has fewer pixels than there are prompts on it.
    """
    slot_map = np.zeros(image_shape[:2], np.min_scalar_type(len(proposals)))
    for index in sorted(range(len(proposals)), key=lambda i: (-proposals[i].mask.sum(), -i)):
        crop_to_box(slot_map, proposals[index].box)[proposals[index].mask] = index + 1
    prediction = Prediction(
        slot_map=slot_map,
        vectors=np.stack([background_embedding, *(proposal.vector for proposal in proposals)]),
        confidences=np.array([1, *(proposal.confidence for proposal in proposals)]),
        background=0,
        proposals=proposals,
    )
    areas = prediction.compute_areas()
    for slot, proposal in enumerate(proposals, 1):
        if areas[slot]:
            continue
        window = crop_to_box(slot_map, proposal.box)
        positions = np.argwhere(proposal.mask & (areas[window] > 1))
        if not len(positions):
            raise SlotsegError(f"Prompt {slot} repeats other prompts on the box {proposal.box}.")
        row, column = positions[0]
        areas[window[row, column]] -= 1
        window[row, column], areas[slot] = slot, 1
    return prediction


def parse_point(point: Sequence[float], image_shape: Sequence[int]) -> tuple[int, int]:
    """Returns the column and row of the pixel under `point` (x, y).

    Raises:
        SlotsegError: If `point` is not two numbers within an image of `image_shape`.
    """
    x, y = _parse_numbers(point, ("x", "y"), "points")
    height, width = image_shape[:2]
    if not (0 <= x < width and 0 <= y < height):
        raise SlotsegError(
            f"The point ({x:g}, {y:g}) in {format_option('points')} lies outside the "
            f"{width}x{height} image."
        )
    return int(x), int(y)


def parse_box(box: Sequence[float], image_shape: Sequence[int], option_name: str) -> Box:
    """Rounds `box` (left, top, width, height) to whole pixels, and clips it to the image.

    Raises:
        SlotsegError: If `box` is not four numbers, or has no area within an image of
            `image_shape`. The message names the parameter `option_name`.
    """
    x, y, box_width, box_height = _parse_numbers(
        box, ("left", "top", "width", "height"), option_name
    )
    height, width = image_shape[:2]
    if not (max(x, 0) < min(x + box_width, width) and max(y, 0) < min(y + box_height, height)):
        raise SlotsegError(
            f"The box ({x:g}, {y:g}, {box_width:g}, {box_height:g}) in "
            f"{format_option(option_name)} has no area within the {width}x{height} image. Give "
            "left, top, width and height in pixels."
        )
    left, top = min(round(max(x, 0)), width - 1), min(round(max(y, 0)), height - 1)
    right, bottom = round(min(x + box_width, width)), round(min(y + box_height, height))
    return left, top, max(1, right - left), max(1, bottom - top)


def _parse_numbers(values: Sequence[float], names: Sequence[str], option_name: str) -> list[float]:
    try:
        numbers = np.asarray(values, float)
    except (TypeError, ValueError):
        numbers = np.zeros(0)
    if numbers.shape != (len(names),) or not np.isfinite(numbers).all():
        raise SlotsegError(
            f"Each item of {format_option(option_name)} needs the finite numbers "
            f"({', '.join(names)}), not {values!r}."
        )
    return numbers.tolist()
