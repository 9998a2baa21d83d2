"""The training tasks of the video prediction models."""

from bisect import bisect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Int, UInt8
from torch import Tensor

from slotseg.core.hardware import Hardware
from slotseg.core.types import Clips, Slots, to_image_tensor
from slotseg.evaluation.image_quality import compute_ssim
from slotseg.io.cache import hash_value
from slotseg.layers.pair_loss import (
    compare_labels,
    compute_pair_loss,
    sample_balanced_pair_positions,
)
from slotseg.methods.leakage import record_training_images
from slotseg.methods.segmenter import Segmenter
from slotseg.methods.video_prediction.base import VideoModelConfig
from slotseg.methods.video_prediction.config import (
    SlotPairLossConfig,
    VideoConfig,
    VideoTrainingConfig,
)
from slotseg.methods.video_prediction.crops import pack_crops
from slotseg.methods.video_prediction.dataset import ClipDataset, PackedClips
from slotseg.methods.video_prediction.feature_cache import VggFeatureCache
from slotseg.methods.video_prediction.flow import FlowPredictor
from slotseg.methods.video_prediction.frame_selection import select_frames
from slotseg.methods.video_prediction.perceptual import FeatureGrids
from slotseg.methods.video_prediction.pseudo_labels import FrameLabels, label_frames
from slotseg.methods.video_prediction.svg import Svg
from slotseg.runs.records import Record
from slotseg.runs.run import Run
from slotseg.training.task import Task

TRAINING_CLIPS = Record("clips", list[str])
"""The digest of each training clip's resized frames."""
INITIALIZATION_SEED_NAME = "Training on clips"
"""Names the random stream of the initial weights. Another name changes what a seed trains."""

_TARGET_FRAMES_PER_WINDOW = 2
_DOUBLE_SPEED_PROBABILITY = 0.2
_MIRROR_PROBABILITY = 0.5
# Adding another window's foreground makes crowded scenes out of few clips.
_FOREGROUND_MIX_PROBABILITY = 0.4
_BACKGROUND_FRAME_COUNT = 9
_FOREGROUND_THRESHOLD = 3


def build_video_task(
    config: VideoConfig,
    run: Run,
    dataset: ClipDataset,
    hardware: Hardware,
    load_segmenter: Callable[[], Segmenter],
) -> Task:
    """Builds an untrained model with its data and losses, and starts `run`.

    Args:
        config: The settings.
        run: Receives the settings and the digests of the training data.
        dataset: The training clips.
        hardware: The device on which features and labels are computed.
        load_segmenter: Loads the model that labels frames for the pair loss, if that is used.

    Raises:
        SlotsegError: Pretrained weights are unavailable, or `run` has other settings or data.
    """
    packed, window_length = dataset.packed, config.model.window_length
    # The run starts only after the build, which fails if pretrained weights are unavailable.
    model = config.model.build()
    clip_digests = [span.digest for span in packed.spans]
    run.start(config, hash_value(clip_digests))
    run.save_record(TRAINING_CLIPS, clip_digests)
    record_training_images(run, (), known_digests=dataset.list_identifying_digests(window_length))
    if model.backbone:
        run.bind_backbone(model.backbone)

    if isinstance(model, FlowPredictor):
        if max_pixels := config.model.whole_frames:
            # The double-speed augmentation reads every second frame of twice the length.
            crop_length = 2 * window_length - 1
            packed = pack_crops(packed.spans, config.model.image_size, max_pixels, crop_length)
        return FlowTask(config.model, model, packed)

    features, labels = None, None
    if model.perception and config.training.cache_features:
        features = VggFeatureCache(model.perception, packed, hardware)
    if pair_loss := config.training.pair_loss:
        window_count = sum(span.length for span in packed.spans) // window_length
        label_count = min(window_count, pair_loss.max_labelled_frames)
        labels = label_frames(packed, label_count, load_segmenter(), hardware)
    return SvgTask(config.training, model, packed, features, labels)


class _WindowTask(Task):
    """A task whose examples are all windows of the clips, at a stride of one frame."""

    def __init__(self, config: VideoModelConfig, packed: PackedClips) -> None:
        super().__init__()
        self._config = config
        self._packed = packed
        self._starts = packed.list_window_starts(config.window_length, stride=1)
        self.example_count = len(self._starts)


class SvgBatch(NamedTuple):
    """Windows of frames, with their cached features and labels if the task has those."""

    clips: Clips
    target_times: Int[Tensor, "batch targets"]
    """The indices of the frames that are reconstructed."""
    grids: FeatureGrids | None = None
    label_times: Int[Tensor, " batch"] | None = None
    """The index of each window's labelled frame, or -1."""
    labels: UInt8[Tensor, "batch height width"] | None = None


class SvgTask(_WindowTask):
    """SVG's reconstruction loss and KL term by teacher forcing, and optionally the pair loss.

    Args:
        config: The training settings.
        model: The model.
        packed: The training clips.
        features: Their cached VGG16 features, or None to compute them in each step.
        labels: Their labelled frames, if there is a pair loss.
    """

    model: Svg

    def __init__(
        self,
        config: VideoTrainingConfig,
        model: Svg,
        packed: PackedClips,
        features: VggFeatureCache | None = None,
        labels: FrameLabels | None = None,
    ) -> None:
        super().__init__(model.config, packed)
        self.model = model
        self._training_config = config
        self._features = features
        self._labels = labels

    def load_batch(self, indices: list[int], generator: torch.Generator) -> SvgBatch:
        """Loads the windows at `indices`. See `Task.load_batch`."""
        starts, length = self._starts[indices], self._config.window_length
        rows = starts[:, None] + np.arange(length)
        grids = self._features.read_features(rows) if self._features else None
        clips = to_image_tensor(self._packed.frames[rows])
        target_times = self._sample_target_times(len(indices), generator)
        if self._labels is None:
            return SvgBatch(clips, target_times, grids)
        label_times, labels = self._labels.find_in_windows(starts, length)
        return SvgBatch(
            clips, target_times, grids, torch.from_numpy(label_times), torch.tensor(labels)
        )

    def forward(self, batch: SvgBatch, progress: Tensor) -> dict[str, Tensor]:
        """Computes the losses. See `Task.forward`."""
        config = self.model.config
        slot_gradient_times = None
        if batch.label_times is not None:
            slot_gradient_times = batch.label_times.clamp_min(0)[:, None]
        elif self._training_config.reconstructed_frames:
            slot_gradient_times = batch.target_times - 1
        output = self.model(batch.clips, batch.grids, batch.target_times, slot_gradient_times)
        target = select_frames(batch.clips, batch.target_times) / 255
        if config.error == "ssim":
            losses = _compute_structural_losses(output.pixels, target)
        else:
            losses = {"pixels": F.mse_loss(output.pixels, target)}
        losses["kl"] = config.kl_weight * output.divergence.mean()
        if pair_loss := self._training_config.pair_loss:
            losses["pairs"] = compute_slot_pair_loss(output.slots, batch, pair_loss)
        return losses

    def _sample_target_times(self, batch_size: int, generator: torch.Generator) -> Tensor:
        times = torch.arange(self.model.config.first_target_time, self._config.window_length)
        count = self._training_config.reconstructed_frames
        if count is None:
            return times.repeat(batch_size, 1)
        return times[torch.rand(batch_size, len(times), generator=generator).argsort(1)[:, :count]]


class FlowTask(_WindowTask):
    """SSIM plus L1 on a few random future frames of each augmented window.

    Args:
        config: The model's settings.
        model: The model.
        packed: The training clips, or crops of them.
    """

    model: FlowPredictor

    def __init__(self, config: VideoModelConfig, model: FlowPredictor, packed: PackedClips) -> None:
        super().__init__(config, packed)
        self.model = model
        double_length_starts = packed.list_window_starts(2 * config.window_length - 1, stride=1)
        self._allows_double_speed = np.isin(self._starts, double_length_starts)
        self._clip_starts = [span.start for span in packed.spans]

    def load_batch(
        self, indices: list[int], generator: torch.Generator
    ) -> tuple[Clips, Tensor, Clips]:
        """Returns the context frames, the target times and the target frames of `indices`."""
        context, batch_size = self._config.context, len(indices)
        shape = batch_size, _TARGET_FRAMES_PER_WINDOW
        times = torch.randint(1, self._config.future + 1, shape, generator=generator)
        offsets = torch.cat([torch.arange(context).expand(batch_size, -1), context - 1 + times], 1)
        windows = []
        for index, frame_offsets in zip(indices, offsets.numpy(), strict=True):
            window = self._read_window(index, frame_offsets, generator)
            if _sample_bernoulli(_FOREGROUND_MIX_PROBABILITY, generator):
                window += self._sample_foreground(frame_offsets, generator)
            windows.append(_mirror_randomly(window, generator))
        clips = torch.stack(windows).clamp(0, 255).byte().contiguous()
        return clips[:, :context], times, clips[:, context:]

    def forward(self, batch: tuple[Clips, Tensor, Clips], progress: Tensor) -> dict[str, Tensor]:
        """Computes the losses. See `Task.forward`."""
        context, times, target = batch
        return _compute_structural_losses((self.model(context, times) + 1) / 2, target / 255)

    def _read_window(self, index: int, offsets: np.ndarray, generator: torch.Generator) -> Tensor:
        is_double_speed = _sample_bernoulli(_DOUBLE_SPEED_PROBABILITY, generator)
        speed = 2 if is_double_speed and self._allows_double_speed[index] else 1
        return to_image_tensor(self._packed.frames[self._starts[index] + speed * offsets]).short()

    def _sample_foreground(self, offsets: np.ndarray, generator: torch.Generator) -> Tensor:
        """Returns a random window's signed difference from the median frame of its clip."""
        index = int(torch.randint(self.example_count, (), generator=generator))
        span = self._packed.spans[bisect(self._clip_starts, self._starts[index]) - 1]
        rows = np.linspace(span.start, span.stop - 1, _BACKGROUND_FRAME_COUNT).astype(int)
        background = to_image_tensor(self._packed.frames[rows]).median(0).values
        difference = self._read_window(index, offsets, generator) - background
        return _mirror_randomly(difference * (difference.abs() > _FOREGROUND_THRESHOLD), generator)


def compute_slot_pair_loss(
    layers: list[Slots], batch: SvgBatch, config: SlotPairLossConfig
) -> Tensor:
    """Computes the pair loss on the labelled frame of each window.

    Args:
        layers: The slots of each layer, for all frames of the batch.
        batch: The windows, with their labels.
        config: The weight and the pair sampling.

    Returns:
        The weighted mean over the layers. A window without a labelled frame adds zero.
    """
    assert batch.labels is not None and batch.label_times is not None
    batch_size, window_length = batch.clips.shape[:2]
    positions = sample_balanced_pair_positions(
        batch.labels,
        config.pair_count,
        config.area_exponent,
        config.near_fraction,
        config.near_deviation,
    )
    weights = compare_labels(batch.labels, positions) * (batch.label_times >= 0)[:, None]
    losses = []
    for slots in layers:
        attention = slots.attention.unflatten(0, (batch_size, window_length))
        masks = select_frames(attention, batch.label_times.clamp_min(0))
        losses.append(compute_pair_loss(masks, positions, weights))
    return config.weight * torch.stack(losses).mean()


def _compute_structural_losses(predicted: Tensor, target: Tensor) -> dict[str, Tensor]:
    return {
        "structure": 1 - compute_ssim(predicted, target).mean(),
        "pixels": F.l1_loss(predicted, target),
    }


def _sample_bernoulli(probability: float, generator: torch.Generator) -> bool:
    return bool(torch.rand((), generator=generator) < probability)


def _mirror_randomly(frames: Tensor, generator: torch.Generator) -> Tensor:
    return frames.flip(-1) if _sample_bernoulli(_MIRROR_PROBABILITY, generator) else frames
