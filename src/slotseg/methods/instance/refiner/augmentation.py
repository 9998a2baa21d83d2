"""Turns a training object into a crop with a random prompt, coarse mask, colour and orientation."""

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy import ndimage

from slotseg.core.segmentation import compute_box
from slotseg.methods.instance.refiner.crops import CropWindow, build_input_array
from slotseg.methods.instance.refiner.examples import RefinerExample
from slotseg.methods.instance.refiner.network import CROP_SIZE
from slotseg.synthetic.instances.noise import generate_smooth_noise

_BOX_PROBABILITY = 0.45
_POINT_PROBABILITY = 0.15
_HEAD_MASK_PROBABILITY = 0.8
_ERROR_GRID_SIZE = 20


def sample_crop(example: RefinerExample, rng: Generator) -> np.ndarray:
    """Returns the channels of `build_input_array` and then the target: (8, size, size)."""
    target = example.labels == example.label
    if rng.random() < _BOX_PROBABILITY:
        if rng.random() < 0.12:
            # Where an edge is blurred, the box decides how much of it belongs to the object.
            target = ndimage.gaussian_filter(target.astype(np.float32), 1.5) > rng.uniform(0.2, 0.5)
            target |= example.labels == example.label
        inputs, window = _sample_box_inputs(example, target, rng)
    else:
        inputs, window = _sample_mask_inputs(example, target, rng)
    target_crop = window.crop_array(target * np.uint8(255)) / np.float32(255)
    crop = np.concatenate([inputs, target_crop[None]])
    crop[:3] = crop[rng.permutation(3)] ** np.float32(rng.uniform(0.7, 1.4))
    if rng.random() < 0.1:
        crop[:3] = 1 - crop[:3]
    crop = np.rot90(crop, rng.integers(4), (1, 2))
    return crop[..., ::-1] if rng.random() < 0.5 else crop


def _sample_box_inputs(
    example: RefinerExample, target: np.ndarray, rng: Generator
) -> tuple[np.ndarray, CropWindow]:
    box = _jitter_box(compute_box(target), 0.04 if rng.random() < 0.15 else 0, rng)
    window = CropWindow.from_box(_jitter_box(box, 0.015, rng))
    if example.prompted_mask is not None and rng.random() < _HEAD_MASK_PROBABILITY:
        coarse_mask = window.crop_array(example.prompted_mask)
    elif rng.random() < 0.3:
        coarse_mask = 128 * window.render_box(box)
    else:
        coarse_mask = _simulate_errors(example, window, rng, is_soft=True)
    return build_input_array(example.pixels, window, coarse_mask, box=box), window


def _sample_mask_inputs(
    example: RefinerExample, target: np.ndarray, rng: Generator
) -> tuple[np.ndarray, CropWindow]:
    if example.head_mask is not None and rng.random() < _HEAD_MASK_PROBABILITY:
        window = CropWindow.from_box(_jitter_box(compute_box(example.head_mask > 0), 0.015, rng))
        coarse_mask = window.crop_array(example.head_mask)
    else:
        window = CropWindow.from_box(_jitter_box(example.box, 0.05, rng))
        coarse_mask = _simulate_errors(example, window, rng, is_soft=False)
    point = None
    if rng.random() < _POINT_PROBABILITY / (1 - _BOX_PROBABILITY):
        point = divmod(int(rng.choice(np.flatnonzero(target))), target.shape[1])[::-1]
    return build_input_array(example.pixels, window, coarse_mask, point=point), window


def _jitter_box(box: tuple[float, ...], std: float, rng: Generator) -> tuple[float, ...]:
    """Moves each side of `box` (left, top, width, height) by `std` times its extent."""
    start_shifts, end_shifts = rng.normal(0, std, (2, 2)) * box[2:]
    return tuple(np.append(box[:2] + start_shifts, box[2:] + end_shifts - start_shifts).tolist())


def _simulate_errors(
    example: RefinerExample, window: CropWindow, rng: Generator, is_soft: bool
) -> np.ndarray:
    """Leaks the object's mask into its neighbours, blurs, warps and unevenly thresholds it."""
    size, severity = _ERROR_GRID_SIZE, rng.uniform(0.25, 1.3)
    is_target = example.labels == example.label
    leak = rng.uniform(0, 110) if rng.random() < 0.3 else 0
    levels = np.where(is_target, np.uint8(255), (example.labels > 0) * np.uint8(leak))
    crop = Image.fromarray(window.crop_array(levels)).reduce(CROP_SIZE // size)
    mask = ndimage.gaussian_filter(np.asarray(crop, np.float32) / 255, 0.2 + 1.2 * severity)
    flow = 0.45 * severity * np.stack([generate_smooth_noise(rng, size, 5) for _ in range(2)])
    mask = ndimage.map_coordinates(mask, np.indices(mask.shape) + flow, order=1, mode="nearest")
    noise = 0.16 * generate_smooth_noise(rng, size, 8) + 0.09 * generate_smooth_noise(rng, size, 3)
    threshold = (0.5 + severity * (rng.uniform(-0.2, 0.2) + noise)).clip(0.07, 0.97)
    margins = Image.fromarray(mask - threshold * mask.max())
    margins = margins.resize((CROP_SIZE, CROP_SIZE), Image.Resampling.BILINEAR)
    gain = rng.uniform(3, 12) if is_soft else rng.uniform(8, 60)
    return 255 * (0.5 + 0.5 * np.tanh(gain * np.asarray(margins)))
