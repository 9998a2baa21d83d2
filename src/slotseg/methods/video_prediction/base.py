"""The settings and the interface that all video prediction models share."""

from abc import ABC, abstractmethod
from typing import ClassVar, Self

from pydantic import Field, model_validator
from torch import nn

from slotseg.backbones.pretrained import Backbone
from slotseg.core.config import Config
from slotseg.core.types import Clips, Masks


class VideoModelConfig(Config):
    """The input and output geometry of a video prediction model."""

    stride: ClassVar[int]
    """The downsampling factor of the model's coarsest feature map."""

    image_size: int = Field(64, ge=16, le=512)
    """The size in pixels of the resized centre square, or of the crops with `whole_frames`."""
    context: int = Field(5, ge=2, le=64)
    """The number of context frames that the model is given."""
    future: int = Field(10, ge=1, le=64)
    """The number of future frames that the model is trained and scored on."""
    whole_frames: int | None = Field(None, ge=32 * 32)
    """If set, frames keep their aspect ratio and at most this many pixels; training uses crops."""

    @model_validator(mode="after")
    def _validate_image_size(self) -> Self:
        if self.image_size % self.stride:
            raise ValueError(f"image_size={self.image_size} is not a multiple of {self.stride}")
        return self

    @property
    def window_length(self) -> int:
        """The number of frames in one example: the context and the future."""
        return self.context + self.future


class VideoModel(nn.Module, ABC):
    """A network that predicts future frames from context frames."""

    is_stochastic: bool
    """Whether two samples for the same context can differ."""

    @property
    def backbone(self) -> Backbone | None:
        """The frozen pretrained network inside the model, if it has one."""
        return next((module for module in self.modules() if isinstance(module, Backbone)), None)

    @abstractmethod
    def predict(self, context: Clips, frame_count: int, sample_count: int = 1) -> Clips:
        """Predicts the frames that follow `context`, with noise from torch's global generator.

        Args:
            context: Frames of shape (batch, context, 3, height, width).
            frame_count: The number of frames to predict.
            sample_count: The number of samples for each clip.

        Returns:
            Frames of shape (sample_count * batch, frame_count, 3, height, width), sample-major.
        """

    @abstractmethod
    def compute_slot_masks(self, context: Clips) -> dict[str, Masks]:
        """Computes the attention masks of the model's slots in the last context frame.

        Args:
            context: Frames of shape (batch, context, 3, height, width).

        Returns:
            Masks of shape (batch, slots, rows, columns) by layer name; empty without slots.
        """
