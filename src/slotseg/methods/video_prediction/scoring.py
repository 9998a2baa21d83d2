"""Scores predicted frames against the ground truth, for each future step."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from slotseg.core.distributed import processes
from slotseg.core.progress import track_progress
from slotseg.core.types import Clips, to_image_tensor
from slotseg.evaluation.image_quality import FloatImages, compute_psnr, compute_ssim
from slotseg.layers.blocks import normalize_pixels
from slotseg.layers.lpips import Lpips
from slotseg.methods.video_prediction.dataset import PackedClips
from slotseg.methods.video_prediction.predictor import FramePredictor

_SAMPLE_BATCH_SIZE = 10
# LPIPS was calibrated at this size, and on whole frames it would take far longer than the model.
_LPIPS_SIZE = 64
_SVG_WINDOW_SIZE = 7
_SVG_DATA_RANGE = 2.0
_PROGRESS_LABEL = "Scoring predictions"

Curves = dict[str, list[float]]
"""The value at each future step, by metric: `ssim`, `psnr`, `lpips` and `svg_ssim`."""


class VideoScores(NamedTuple):
    """The scores of a video prediction run."""

    ssim: float
    """The mean over the samples, windows and future steps."""
    psnr: float
    """The same mean, in dB."""
    lpips: float | None
    """The same mean, or None if LPIPS is turned off."""
    mean: Curves
    """The mean over the samples."""
    best: Curves
    """The sample that is best by each metric over its whole window."""
    last_frame: Curves
    """The baseline that repeats the last context frame."""
    samples: int
    windows: int
    clips: int
    protocol: str


class WindowScores(NamedTuple):
    """One metric for every scored frame."""

    last_frame: Float[Tensor, "windows time"]
    samples: Float[Tensor, "samples windows time"]
    is_higher_better: bool

    def select_best_samples(self, sample_count: int | None = None) -> Tensor:
        """Returns each window's best of the first `sample_count` samples, as (windows, time)."""
        samples = self.samples[:sample_count]
        means = samples.mean(2)
        best_indices = means.argmax(0) if self.is_higher_better else means.argmin(0)
        return samples[best_indices, torch.arange(samples.shape[1])]


class _Batch(NamedTuple):
    windows: np.ndarray
    samples: Iterable[Clips]
    """Each holds one predicted future for each window."""


def compute_svg_ssim(first: FloatImages, second: FloatImages) -> Float[Tensor, "*frames"]:
    """Computes SSIM as SVG's evaluation script does, which reads higher than Wang et al.'s.

    That script uses a uniform 7 x 7 window, sample covariances and a data range of 2.

    Args:
        first: Images from 0 to 1, of shape (..., channels, height, width).
        second: Images of the same shape.

    Returns:
        The mean over the channels and positions, for each image.
    """
    moments = first, second, first.square() + second.square(), first * second
    first_mean, second_mean, square_mean, product_mean = (
        F.avg_pool2d(moment.flatten(0, -3), _SVG_WINDOW_SIZE, 1) for moment in moments
    )
    correction = _SVG_WINDOW_SIZE**2 / (_SVG_WINDOW_SIZE**2 - 1)
    mean_product = first_mean * second_mean
    mean_squares = first_mean.square() + second_mean.square()
    covariance = correction * (product_mean - mean_product)
    variance_sum = correction * (square_mean - mean_squares)
    c1, c2 = (0.01 * _SVG_DATA_RANGE) ** 2, (0.03 * _SVG_DATA_RANGE) ** 2
    luminance = (2 * mean_product + c1) / (mean_squares + c1)
    structure = (2 * covariance + c2) / (variance_sum + c2)
    return (luminance * structure).mean((-2, -1)).view(first.shape[:-2]).mean(-1)


def score_predictions(
    predictor: FramePredictor, packed: PackedClips, starts: np.ndarray
) -> VideoScores:
    """Scores the windows of `packed` whose first rows are `starts`, and averages over them."""
    metrics = score_windows(predictor, packed, starts)
    mean = {name: scores.samples.mean((0, 1)).tolist() for name, scores in metrics.items()}
    model = predictor.config.model
    resolution = "whole frames" if model.whole_frames else f"{model.image_size} px"
    clip_indices = np.searchsorted([span.start for span in packed.spans], starts, "right")
    return VideoScores(
        ssim=float(np.mean(mean["ssim"])),
        psnr=float(np.mean(mean["psnr"])),
        lpips=float(np.mean(mean["lpips"])) if "lpips" in mean else None,
        mean=mean,
        best={
            name: scores.select_best_samples().mean(0).tolist() for name, scores in metrics.items()
        },
        last_frame={name: scores.last_frame.mean(0).tolist() for name, scores in metrics.items()},
        samples=len(metrics["ssim"].samples),
        windows=len(starts),
        clips=len(np.unique(clip_indices)),
        protocol=f"{resolution}, {model.context} frames given, {model.future} predicted",
    )


@torch.no_grad()
def score_windows(
    predictor: FramePredictor, packed: PackedClips, starts: np.ndarray
) -> dict[str, WindowScores]:
    """Samples futures for some windows, and scores each frame.

    Args:
        predictor: The model, with the sample count and the LPIPS setting in its config.
        packed: The clips.
        starts: The first row of each window, ascending. The windows must not overlap.

    Returns:
        The scores by metric. With several processes, the windows are grouped by process.
    """
    config, device = predictor.config, predictor.hardware.device
    lpips = Lpips(config.inference.lpips).to(device) if config.inference.lpips else None
    predict = _predict_whole_frames if config.model.whole_frames else _predict_squares
    batch_scores: dict[str, list[Tensor]] = defaultdict(list)
    for batch in predict(predictor, packed, starts):
        for name, values in score_samples(*batch, predictor, lpips).items():
            batch_scores[name].append(values.cpu())
    process_scores = processes.gather(lambda: batch_scores)
    metrics = {}
    for name in process_scores[0]:
        values = torch.cat([part for scores in process_scores for part in scores[name]], 1).double()
        metrics[name] = WindowScores(values[0], values[1:], is_higher_better=name != "lpips")
    return metrics


@torch.no_grad()
def score_samples(
    windows: np.ndarray, samples: Iterable[Clips], predictor: FramePredictor, lpips: Lpips | None
) -> dict[str, Tensor]:
    """Scores predicted futures.

    Args:
        windows: The true frames, uint8 of shape (windows, time, height, width, 3).
        samples: Each holds one predicted future for each window.
        predictor: The model that predicted them.
        lpips: The LPIPS metric, or None to leave it out.

    Returns:
        Each metric as (1 + samples, windows, future), with the last-frame baseline first.
    """
    model = predictor.config.model
    frames = to_image_tensor(windows).to(predictor.hardware.device)
    context, target = frames.split([model.context, model.future], 1)
    target_features = _extract_lpips_features(lpips, target, predictor) if lpips else []
    scores = defaultdict(list)
    for predicted in chain([context[:, -1:]], samples):
        pair = torch.broadcast_tensors(predicted / 255, target / 255)
        scores["ssim"].append(compute_ssim(*pair))
        scores["psnr"].append(compute_psnr(*pair))
        if lpips:
            features = _extract_lpips_features(lpips, predicted, predictor)
            scores["lpips"].append(lpips.compute_distance(features, target_features))
        scores["svg_ssim"].append(compute_svg_ssim(*pair))
    return {name: torch.stack(values) for name, values in scores.items()}


def _extract_lpips_features(lpips: Lpips, clips: Clips, predictor: FramePredictor) -> list[Tensor]:
    pixels = normalize_pixels(clips.flatten(0, 1))
    scale = _LPIPS_SIZE / min(pixels.shape[2:])
    if predictor.config.model.whole_frames and scale < 1:
        pixels = F.interpolate(pixels, scale_factor=scale, mode="bilinear", antialias=True)
    with predictor.hardware.autocast():
        layers = lpips.extract_features(pixels)
    return [layer.unflatten(0, clips.shape[:2]) for layer in layers]


def _predict_whole_frames(
    predictor: FramePredictor, packed: PackedClips, starts: np.ndarray
) -> Iterator[_Batch]:
    model = predictor.config.model
    local_starts = starts[processes.rank :: processes.world_size]
    windows = packed.read_original_windows(local_starts, model.window_length)
    for window in track_progress(windows, _PROGRESS_LABEL, len(local_starts)):
        predicted = predictor.predict_frames(list(window[: model.context]), model.future)
        yield _Batch(window[None], [to_image_tensor(predicted[None]).to(predictor.hardware.device)])


def _predict_squares(
    predictor: FramePredictor, packed: PackedClips, starts: np.ndarray
) -> Iterator[_Batch]:
    model, batch_size = predictor.config.model, predictor.config.inference.window_batch_size
    offsets = range(0, len(starts), batch_size)[processes.rank :: processes.world_size]
    for offset in track_progress(offsets, _PROGRESS_LABEL, len(offsets)):
        rows = starts[offset : offset + batch_size, None] + np.arange(model.window_length)
        windows = packed.frames[rows]
        yield _Batch(windows, _iterate_samples(predictor, windows[:, : model.context], offset))


def _iterate_samples(predictor: FramePredictor, context: np.ndarray, seed: int) -> Iterator[Clips]:
    config = predictor.config
    total_count = config.inference.samples if predictor.model.is_stochastic else 1
    for first_index in range(0, total_count, _SAMPLE_BATCH_SIZE):
        sample_count = min(_SAMPLE_BATCH_SIZE, total_count - first_index)
        futures = predictor.sample_futures(
            context, config.model.future, seed, first_index, sample_count=sample_count
        )
        yield from futures.split(len(context))
