"""Estimates camera motion by robust affine Lucas-Kanade registration of gray thumbnails."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from slotseg.core.types import Pixels
from slotseg.io.images import compute_bounded_size

_THUMBNAIL_PIXEL_COUNT = 112 * 84
_MIN_THUMBNAIL_SIZE = 8
# The iteration count for each downscale factor.
_COARSE_ITERATIONS = {4: 6, 2: 4}
_FINE_ITERATIONS = 4
# The only level, if the shift is known approximately.
_GUIDED_FACTOR = 2
_GUIDED_ITERATIONS = 4
# Residuals below this many gray levels are noise.
_NOISE_LEVEL = 2.0
# A gradient below this many gray levels a pixel is outweighed by the damping.
_MIN_GRADIENT = 0.3
_BRIGHTNESS_SAMPLE_STRIDE = 3
_CONVERGENCE_STEP = 0.03
# Below this cost, the coarse levels are skipped.
_ALIGNED_COST = 0.5
# A frame that has shifted by this fraction of its size becomes the new key frame.
_MAX_KEY_FRAME_SHIFT = 0.01
_NO_OVERLAP_COST = 1e9


def make_color_thumbnail(pixels: Pixels) -> np.ndarray:
    """Downscales RGB of shape (height, width, 3) to about 112 x 84 pixels."""
    bounded_size = compute_bounded_size(pixels, _THUMBNAIL_PIXEL_COUNT)
    height, width = (max(_MIN_THUMBNAIL_SIZE, size) for size in bounded_size)
    image = Image.fromarray(pixels)
    return np.asarray(image.resize((width, height), Image.Resampling.BOX, reducing_gap=2))


def make_thumbnail(pixels: Pixels) -> np.ndarray:
    """Downscales RGB of shape (height, width, 3) to gray uint8 of about 112 x 84 pixels."""
    return _convert_to_gray(make_color_thumbnail(pixels))


def register_images(
    reference: np.ndarray, image: np.ndarray, ignored: np.ndarray | None = None
) -> np.ndarray:
    """Estimates the affine transform between two thumbnails, whose brightness may differ.

    Args:
        reference: A gray thumbnail of shape (height, width).
        image: Another of the same shape.
        ignored: Booleans of that shape, which exclude pixels of `reference`.

    Returns:
        The 3 x 3 matrix from a point (x, y, 1) of `reference` to the same point of `image`, in
        coordinates from -1 to 1.
    """
    weights = np.ones(reference.shape) if ignored is None else 1.0 - ignored
    identity = np.eye(3)
    fine_level = _PyramidLevel(1, reference, image, weights)
    if fine_level.compute_cost(identity) < _ALIGNED_COST:
        return fine_level.refine_matrix(identity, _FINE_ITERATIONS)
    matrix = identity
    for factor, iteration_count in _COARSE_ITERATIONS.items():
        if min(reference.shape) >= _MIN_THUMBNAIL_SIZE * factor:
            level = _PyramidLevel(factor, reference, image, weights)
            matrix = level.refine_matrix(matrix, iteration_count)
    # At the coarse levels, moving objects can outweigh the background.
    matrix = min(identity, matrix, key=fine_level.compute_cost)
    return fine_level.refine_matrix(matrix, _FINE_ITERATIONS)


def compute_max_shift(matrix: np.ndarray) -> float:
    """Returns the largest displacement of a corner under `matrix`, as a fraction of the size."""
    return float(np.abs(matrix - np.eye(3)).sum(1).max() / 2)


def convert_to_pixel_coordinates(matrix: np.ndarray, height: int, width: int) -> np.ndarray:
    """Converts a 3 x 3 transform of coordinates from -1 to 1 into one of pixel coordinates."""
    to_pixels = np.array([[width, 0, width], [0, height, height], [0, 0, 2]]) / 2
    return to_pixels @ matrix @ np.linalg.inv(to_pixels)


def estimate_gain_and_offset(reference: np.ndarray, values: np.ndarray) -> tuple[float, float]:
    """Fits `values = gain * reference + offset` robustly, for gray levels of one shape."""
    reference = reference.astype(np.float32).ravel()
    values = values.astype(np.float32).ravel()
    gain = 1.0
    offset = float(np.median(values - reference))
    for _ in range(3):
        weights = _compute_robust_weights(values - gain * reference - offset)
        weights /= weights.sum()
        # The noise term keeps the gain at 1 in a scene without contrast.
        reference_variance, variance = (
            weights @ (levels - weights @ levels) ** 2 + _NOISE_LEVEL**2
            for levels in (reference, values)
        )
        gain = float(variance / reference_variance) ** 0.5
        offset = float(weights @ values) - gain * float(weights @ reference)
    return gain, offset


class KeyFrame(NamedTuple):
    """The frame that later frames are registered with, so that a fixed camera does not drift."""

    thumbnail: np.ndarray
    object_mask: np.ndarray
    latest_to_key: np.ndarray
    """The 3 x 3 transform from the latest frame to this one."""


def estimate_camera_motion(
    key_frame: KeyFrame | None,
    color_thumbnail: np.ndarray,
    get_object_mask: Callable[[tuple[int, ...]], np.ndarray],
    predicted_shift: np.ndarray | None = None,
) -> tuple[np.ndarray, KeyFrame]:
    """Registers the next frame of a clip, ignoring its objects.

    Args:
        key_frame: From the call for the previous frame, or None at the start of a shot.
        color_thumbnail: The frame, from `make_color_thumbnail`.
        get_object_mask: Returns booleans of the given shape that are true on objects.
        predicted_shift: The background's approximate (x, y) since the previous frame, in
            coordinates from -1 to 1. It replaces most of the search.

    Returns:
        The 3 x 3 transform from the previous frame to this one, in coordinates from -1 to 1, and
        the key frame for the next call.
    """
    thumbnail = _convert_to_gray(color_thumbnail)
    object_mask = ndimage.maximum_filter(get_object_mask(thumbnail.shape), 3)
    next_key_frame = KeyFrame(thumbnail, object_mask, np.eye(3))
    if key_frame is None:
        return np.eye(3), next_key_frame
    ignored = object_mask | key_frame.object_mask
    if predicted_shift is None:
        to_key = register_images(thumbnail, key_frame.thumbnail, ignored)
    else:
        to_previous = np.eye(3)
        to_previous[:2, 2] = -predicted_shift
        level = _PyramidLevel(_GUIDED_FACTOR, thumbnail, key_frame.thumbnail, 1.0 - ignored)
        to_key = level.refine_matrix(key_frame.latest_to_key @ to_previous, _GUIDED_ITERATIONS)
    if compute_max_shift(to_key) < _MAX_KEY_FRAME_SHIFT:
        next_key_frame = key_frame._replace(latest_to_key=to_key)
    return np.linalg.inv(to_key) @ key_frame.latest_to_key, next_key_frame


class _PyramidLevel:
    """The registration problem at one downscale factor."""

    def __init__(
        self, factor: int, reference: np.ndarray, image: np.ndarray, weights: np.ndarray
    ) -> None:
        reference = _downscale_and_blur(reference, factor)
        self._reference = reference.ravel()
        self._image = _downscale_and_blur(image, factor)
        self._is_background = _downscale_and_blur(weights, factor).ravel() > 0.99
        self._half_size = np.array(reference.shape[::-1])[:, None] / 2
        cells = np.indices(reference.shape).reshape(2, -1)[::-1]
        self._points = np.vstack([(cells + 0.5) / self._half_size - 1, np.ones(reference.size)])
        y_gradient, x_gradient = (gradient.ravel() for gradient in np.gradient(reference))
        self._jacobian = np.vstack([x_gradient * self._points, y_gradient * self._points])
        # Edges are the most informative, and have the largest residuals until convergence.
        self._residual_scales = 1 + np.hypot(y_gradient, x_gradient) / 8

    def compute_cost(self, matrix: np.ndarray) -> float:
        """Returns the mean Cauchy loss of the valid pixels under `matrix`."""
        residuals, is_valid = self._compute_residuals(matrix)
        if not is_valid.any():
            return _NO_OVERLAP_COST
        return float(np.log1p((residuals / _NOISE_LEVEL) ** 2).sum() / is_valid.sum())

    def refine_matrix(self, matrix: np.ndarray, iteration_count: int) -> np.ndarray:
        """Takes up to `iteration_count` damped Gauss-Newton steps from `matrix`."""
        damping = np.eye(6) * _MIN_GRADIENT**2 * len(self._reference)
        for _ in range(iteration_count):
            residuals, is_valid = self._compute_residuals(matrix)
            weights = is_valid * _compute_robust_weights(residuals / self._residual_scales)
            weighted_jacobian = self._jacobian * weights
            hessian = weighted_jacobian @ self._jacobian.T + damping
            step = np.linalg.solve(hessian, weighted_jacobian @ residuals)
            update = np.vstack([step.reshape(2, 3) / self._half_size, np.zeros(3)])
            matrix = matrix @ (np.eye(3) - update)
            if np.abs(step).max() < _CONVERGENCE_STEP:
                break
        return matrix

    def _compute_residuals(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns brightness-compensated residuals, which are 0 at invalid pixels, and validity."""
        x, y = (matrix[:2] @ self._points + 1) * self._half_size - 0.5
        warped = ndimage.map_coordinates(self._image, [y, x], order=1, cval=np.nan)
        is_valid = self._is_background & ~np.isnan(warped)
        residuals = np.zeros(len(warped))
        if is_valid.any():
            reference, values = self._reference[is_valid], warped[is_valid]
            stride = _BRIGHTNESS_SAMPLE_STRIDE
            gain, offset = estimate_gain_and_offset(reference[::stride], values[::stride])
            residuals[is_valid] = (values - offset) / gain - reference
        return residuals, is_valid


def _convert_to_gray(pixels: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).convert("L"))


def _downscale_and_blur(gray: np.ndarray, factor: int) -> np.ndarray:
    height, width = gray.shape
    image = Image.fromarray(gray.astype(np.float32))
    downscaled = image.resize((width // factor, height // factor), Image.Resampling.BOX)
    return ndimage.gaussian_filter(np.asarray(downscaled), 0.7, radius=2)


def _compute_robust_weights(residuals: np.ndarray) -> np.ndarray:
    """Returns Geman-McClure weights, which discount the large residuals of moving objects."""
    sample = residuals[:: 1 + len(residuals) // 1000]
    scale = max(_NOISE_LEVEL, 4 * float(np.median(np.abs(sample))))
    return 1 / (1 + (residuals / scale) ** 2) ** 2
