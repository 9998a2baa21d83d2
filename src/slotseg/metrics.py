"""The metrics of `slotseg eval`, on batched tensors.

Values are fractions, with 1 the best; `slotseg eval` prints mask metrics as percentages.
"""

import math

import torch
from torch import Tensor

from slotseg.core.errors import SlotsegError
from slotseg.core.types import IGNORED
from slotseg.evaluation import image_quality
from slotseg.evaluation.segmentation import ContingencyTable

__all__ = ["compute_fg_ari", "compute_mbo", "compute_miou", "compute_ssim"]


def compute_fg_ari(prediction: Tensor, ground_truth: Tensor) -> Tensor:
    """Computes the adjusted Rand index on the pixels of ground-truth objects.

    Args:
        prediction: Integer labels of shape (..., height, width), or masks of shape
            (..., slots, height, width), of which the argmax is taken.
        ground_truth: Integer labels of shape (..., height, width). 0 is the background, and -1
            marks ignored pixels.

    Returns:
        One value for each image, of shape (...). NaN where the ground truth has no object.

    Raises:
        SlotsegError: If a shape or dtype is invalid.
    """
    return _compute_mask_metric("fg_ari", prediction, ground_truth)


def compute_mbo(prediction: Tensor, ground_truth: Tensor) -> Tensor:
    """Computes the mean best overlap: each object's highest IoU, averaged over the objects.

    Args:
        prediction: As for `compute_fg_ari`.
        ground_truth: As for `compute_fg_ari`.

    Returns:
        One value for each image, of shape (...). NaN where the ground truth has no object.

    Raises:
        SlotsegError: If a shape or dtype is invalid.
    """
    return _compute_mask_metric("mbo", prediction, ground_truth)


def compute_miou(
    prediction: Tensor, ground_truth: Tensor, *, include_background: bool = False
) -> Tensor:
    """Computes the mean IoU of the objects under the best one-to-one matching with segments.

    Args:
        prediction: As for `compute_fg_ari`.
        ground_truth: As for `compute_fg_ari`.
        include_background: Selects CLEVRTex's definition, which matches the background too and
            divides by the larger of the two segment counts.

    Returns:
        One value for each image, of shape (...). NaN where the ground truth has no object.

    Raises:
        SlotsegError: If a shape or dtype is invalid.
    """
    return _compute_mask_metric("miou", prediction, ground_truth, include_background)


def compute_ssim(prediction: Tensor, ground_truth: Tensor) -> Tensor:
    """Computes SSIM with an 11 x 11 Gaussian window (Wang et al. 2004). It is differentiable.

    Args:
        prediction: Images of shape (..., channels, height, width): uint8, or floats from 0 to 1.
        ground_truth: Images of the same shape.

    Returns:
        One value for each image, of shape (...).

    Raises:
        SlotsegError: If a shape or dtype is invalid, or an image is smaller than the window.
    """
    predicted_images = _convert_images("prediction", prediction)
    true_images = _convert_images("ground_truth", ground_truth)
    if predicted_images.shape != true_images.shape:
        raise SlotsegError(
            f"`prediction` has shape {tuple(predicted_images.shape)} and `ground_truth` has shape "
            f"{tuple(true_images.shape)}. They must be equal."
        )
    return image_quality.compute_ssim(predicted_images, true_images)


def _convert_images(name: str, images: Tensor) -> Tensor:
    images, window_size = torch.as_tensor(images), image_quality.SSIM_WINDOW_SIZE
    if images.ndim < 3 or min(images.shape[-2:]) < window_size:
        raise SlotsegError(
            f"`{name}` has shape {tuple(images.shape)}. Expected (..., channels, height, width), "
            f"with height and width of at least {window_size}."
        )
    if images.dtype == torch.uint8:
        return images.float() / 255
    if not images.is_floating_point():
        raise SlotsegError(f"`{name}` has dtype {images.dtype}. Expected uint8 or a float type.")
    return images.float()


def _compute_mask_metric(
    name: str, prediction: Tensor, ground_truth: Tensor, include_background: bool = False
) -> Tensor:
    ground_truth = torch.as_tensor(ground_truth)
    _check_ground_truth(ground_truth)
    labels = _convert_prediction(torch.as_tensor(prediction), ground_truth.shape)
    size = ground_truth.shape[-2:]
    true_maps = ground_truth.reshape(-1, *size).cpu().long().numpy()
    predicted_maps = labels.reshape(-1, *size).cpu().long().numpy()
    values = []
    for label_maps in zip(true_maps, predicted_maps, strict=True):
        scores = ContingencyTable(label_maps).compute_scores(include_background)
        values.append(getattr(scores, name) / 100 if scores else math.nan)
    return torch.tensor(values, device=labels.device).reshape(ground_truth.shape[:-2])


def _check_ground_truth(labels: Tensor) -> None:
    if labels.ndim < 2 or not labels.numel() or labels.is_floating_point():
        raise SlotsegError(
            f"`ground_truth` has shape {tuple(labels.shape)} and dtype {labels.dtype}. Expected "
            "non-empty integer labels of shape (..., height, width)."
        )
    if (min_label := int(labels.long().min())) < IGNORED:
        raise SlotsegError(f"`ground_truth` has the label {min_label}. The lowest is {IGNORED}.")


def _convert_prediction(prediction: Tensor, shape: torch.Size) -> Tensor:
    if prediction.shape == shape and not prediction.is_floating_point():
        return prediction
    shape_without_slots = prediction.shape[:-3] + prediction.shape[-2:]
    if prediction.ndim == len(shape) + 1 and shape_without_slots == shape and prediction.numel():
        return prediction.max(-3).indices
    raise SlotsegError(
        f"`prediction` has shape {tuple(prediction.shape)} and dtype {prediction.dtype}, and "
        f"`ground_truth` has shape {tuple(shape)}. Expected integer labels of that shape, or "
        "masks with a slot axis before the height."
    )
