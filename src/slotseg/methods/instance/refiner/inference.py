"""Applies the refiner to single masks and to whole predictions."""

from collections.abc import Iterable, Iterator
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit, logit

from slotseg.core.regions import find_object_windows
from slotseg.core.segmentation import Box, Prediction, Proposal, crop_to_box
from slotseg.core.types import Pixels
from slotseg.methods.instance.merging import crop_proposal
from slotseg.methods.instance.refiner.crops import CropWindow, build_input_array, split_inputs
from slotseg.methods.instance.refiner.network import MaskRefiner, RefinerConfig
from slotseg.pretrained import PRETRAINED_DIRECTORY
from slotseg.runs.run import Run

REFINER_RUN = Run(PRETRAINED_DIRECTORY / "refiner")
"""The run of the packaged refiner, for instance models that have none of their own."""
_BATCH_SIZE = 8
MIN_AGREEMENT = 0.4
_LEVELS_PER_LOGIT = 16
# Below 0, because annotators include more than half of a blurred edge.
LOGIT_THRESHOLD = -0.2
_STABILITY_MARGIN = 1.5
_BOX_LOGIT_THRESHOLD = -0.4
_ELLIPSE_WEIGHT = 2.5
_MIN_BOX_FILL = 0.03


class RefinerRequest(NamedTuple):
    """The arguments of `build_input_array` for one object."""

    window: CropWindow
    coarse_mask: np.ndarray
    box: Box | None = None
    point: tuple[int, int] | None = None

    @classmethod
    def from_mask(
        cls, box: Box, mask: np.ndarray, point: tuple[int, int] | None = None
    ) -> "RefinerRequest":
        """Describes the boolean `mask` that fills `box`, with a `point` (x, y) on its object."""
        window = CropWindow.from_box(box)
        return cls(window, window.crop_array(mask * np.uint8(255), box[:2]), point=point)


def load_refiner(run: Run, device: torch.device) -> MaskRefiner:
    """Returns the refiner of `run` on `device`, prepared for inference.

    Raises:
        SlotsegError: If its weights are missing or do not fit its `model` settings.
    """
    config = RefinerConfig.parse(run.read_settings()["model"])
    refiner = run.load_model(lambda: MaskRefiner(config)).fuse_layers().to(device)
    return refiner.to(memory_format=torch.channels_last)


def predict_logits(
    refiner: MaskRefiner, pixels: Pixels, requests: Iterable[RefinerRequest]
) -> Iterator[np.ndarray]:
    """Yields the logits of each of `requests` on the image `pixels`, in the request's crop."""
    for batch in batched(requests, _BATCH_SIZE):
        yield from _run_network(refiner, [build_input_array(pixels, *item) for item in batch])


def predict_box_mask(
    refiner: MaskRefiner, pixels: Pixels, box: Box, coarse_mask: np.ndarray
) -> np.ndarray:
    """Segments the object in a tight box, by the mean of three differently mirrored passes.

    They start from the coarse mask, from that mask blended with the inscribed ellipse, and from
    no mask, since the head misses some objects altogether.

    Args:
        refiner: The network.
        pixels: The image, of shape (height, width, 3).
        box: The object's left, top, width and height.
        coarse_mask: The head's probabilities as uint8, in the crop of `CropWindow.from_box(box)`.

    Returns:
        Booleans that fill `box`, of which some are true.
    """
    window = CropWindow.from_box(box)
    box_mask = window.render_box(box)
    x, y = (
        (2 * profile.cumsum() - profile) / profile.sum() - 1
        for profile in (box_mask.max(0), box_mask.max(1))
    )
    prior_logits = 1 + _ELLIPSE_WEIGHT * (1 - x**2 - y[:, None] ** 2)
    blended_mask = 255 * expit(logit(coarse_mask.clip(2, 253) / 255) + prior_logits)
    variants = (coarse_mask, ()), (blended_mask, (-2,)), (128 * box_mask, (-1,))
    arrays = [
        np.flip(build_input_array(pixels, window, mask, box), axes) for mask, axes in variants
    ]
    results = zip(_run_network(refiner, arrays), variants, strict=True)
    mean_logits = np.mean([np.flip(logits, axes) for logits, (_, axes) in results], 0)
    logits = window.restore_logits(mean_logits, box)
    return logits >= min(_BOX_LOGIT_THRESHOLD, np.quantile(logits, 1 - _MIN_BOX_FILL))


@torch.inference_mode()
def _run_network(refiner: MaskRefiner, arrays: list[np.ndarray]) -> np.ndarray:
    inputs = torch.from_numpy(np.stack(arrays)).to(refiner.output.weight.device)
    return refiner(split_inputs(inputs))[:, 0].cpu().numpy()


def refine_prediction(
    refiner: MaskRefiner, pixels: Pixels, prediction: Prediction, confidence_threshold: float
) -> tuple[Prediction, np.ndarray]:
    """Refines the outline of each object and proposal.

    Args:
        refiner: The network.
        pixels: The image, of shape (height, width, 3).
        prediction: Its coarse masks, with slot 0 as the background.
        confidence_threshold: Objects from this confidence on compete for pixels by their logits.
            The others get only the pixels that remain.

    Returns:
        The refined prediction, and the stability of each slot's outline, from 0 to 1.
    """
    coarse_map, confidences = prediction.slot_map, prediction.confidences
    windows = find_object_windows(coarse_map)
    slots = sorted(windows, key=lambda slot: -confidences[slot])

    def crop_slot(slot: int) -> tuple[Box, np.ndarray]:
        rows, columns = windows[slot]
        mask = coarse_map[rows, columns] == slot
        return (columns.start, rows.start, mask.shape[1], len(mask)), mask

    stabilities = np.ones(len(confidences))
    slot_map, best_levels = np.zeros_like(coarse_map), np.zeros(coarse_map.shape, np.uint8)
    results = _refine_masks(refiner, pixels, map(crop_slot, slots))
    for slot, (box, levels, stability) in zip(slots, results, strict=True):
        stabilities[slot] = stability
        competing_levels = crop_to_box(best_levels, box)
        is_winner = levels > competing_levels
        if confidences[slot] < confidence_threshold:
            is_winner &= competing_levels == 0
        crop_to_box(slot_map, box)[is_winner] = slot
        np.maximum(competing_levels, levels, out=competing_levels)
    proposals = refine_proposals(refiner, pixels, list(prediction.proposals))
    return prediction._replace(slot_map=slot_map, proposals=proposals), stabilities


def refine_proposals(
    refiner: MaskRefiner, pixels: Pixels, proposals: list[Proposal]
) -> list[Proposal]:
    """Refines the masks of `proposals` on the image `pixels`, independently of each other."""
    results = _refine_masks(refiner, pixels, ((item.box, item.mask) for item in proposals))
    return [
        crop_proposal(levels > 0, box[:2], proposal.confidence, proposal.vector) or proposal
        for proposal, (box, levels, _) in zip(proposals, results, strict=True)
    ]


def _refine_masks(
    refiner: MaskRefiner, pixels: Pixels, masks: Iterable[tuple[Box, np.ndarray]]
) -> Iterator[tuple[Box, np.ndarray, float]]:
    """Yields each mask's box, uint8 levels in it that are positive on the object, and stability.

    The stability is the IoU of the masks at a high and at a low threshold, as in SAM.
    A mask that the refiner replaces with something else is kept, at the lowest level.
    """
    for batch in batched(masks, _BATCH_SIZE):
        requests = [RefinerRequest.from_mask(box, mask) for box, mask in batch]
        results = predict_logits(refiner, pixels, requests)
        for (box, mask), request, logits in zip(batch, requests, results, strict=True):
            margins = logits - LOGIT_THRESHOLD
            inner_area, outer_area = (
                int(np.count_nonzero(margins > sign * _STABILITY_MARGIN)) for sign in (1, -1)
            )
            stability = inner_area / max(1, outer_area)
            before, after = request.coarse_mask > 127, margins > 0
            if (before & after).sum() <= MIN_AGREEMENT * (before | after).sum():
                yield box, mask.astype(np.uint8), stability
                continue
            region = request.window.clip_to_image(pixels.shape)
            levels = request.window.restore_logits(_LEVELS_PER_LOGIT * margins, region)
            yield region, np.ceil(levels.clip(0, 255)).astype(np.uint8), stability
