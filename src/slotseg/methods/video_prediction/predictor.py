"""Applies a trained video prediction model."""

import numpy as np
import torch

from slotseg.core.hardware import Hardware
from slotseg.core.randomness import seed_global_generators
from slotseg.core.types import Clips, Masks, Pixels, to_image_tensor
from slotseg.methods.video_prediction.base import VideoModel
from slotseg.methods.video_prediction.config import VideoConfig
from slotseg.methods.video_prediction.full_resolution import predict_full_resolution
from slotseg.runs.run import Run


class FramePredictor:
    """The model of a run, loaded onto a device.

    Args:
        run: The run.
        config: Its settings, with any overrides.
        hardware: The device.

    Raises:
        SlotsegError: The weights do not fit `config`, or the backbone is not that of the run.
    """

    def __init__(self, run: Run, config: VideoConfig, hardware: Hardware) -> None:
        self.run = run
        self.config = config
        self.hardware = hardware
        self.model: VideoModel = run.load_model(config.model.build).to(hardware.device)
        if self.model.backbone:
            run.require_backbone(self.model.backbone)

    @torch.no_grad()
    def sample_futures(
        self, context: np.ndarray, frame_count: int, *seed_key: int | str, sample_count: int = 1
    ) -> Clips:
        """Samples futures for a batch of clips at the model's input size.

        Args:
            context: uint8 frames of shape (batch, context, height, width, 3).
            frame_count: The number of frames to predict.
            *seed_key: Seeds the noise.
            sample_count: The number of samples for each clip.

        Returns:
            Frames of shape (sample_count * batch, frame_count, 3, height, width), sample-major.
        """
        clips = to_image_tensor(context).to(self.hardware.device)
        # What a stored run predicts depends on the name of this random stream.
        with seed_global_generators("future", *seed_key):
            return self.model.predict(clips, frame_count, sample_count)

    def predict_frames(
        self, context: list[Pixels], frame_count: int, *seed_key: int | str
    ) -> np.ndarray:
        """Samples one future for whole frames of any size.

        Args:
            context: The context frames, each of shape (height, width, 3).
            frame_count: The number of frames to predict.
            *seed_key: Seeds the noise.

        Returns:
            uint8 frames of shape (frame_count, height, width, 3), at the last frame's size.
        """
        return predict_full_resolution(
            lambda clips: self.sample_futures(clips, frame_count, *seed_key),
            context,
            self.config.model,
        )

    @torch.no_grad()
    def compute_slot_masks(self, context: np.ndarray) -> dict[str, Masks]:
        """Returns `VideoModel.compute_slot_masks` for `context` as in `sample_futures`."""
        return self.model.compute_slot_masks(to_image_tensor(context).to(self.hardware.device))
