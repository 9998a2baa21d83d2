"""A video prediction model as a deterministic function, for export."""

import numpy as np
import torch
from torch import Tensor, nn

from slotseg.core.randomness import create_generator
from slotseg.core.types import Clips, to_image_tensor
from slotseg.methods.video_prediction.base import VideoModel, VideoModelConfig
from slotseg.methods.video_prediction.svg import Svg
from slotseg.synthetic.scenes.motion import generate_clip


class RolloutNetwork(nn.Module):
    """Predicts all future frames of one clip, with the noise as an input.

    Args:
        model: The trained model.
        config: Its input and output geometry.
    """

    def __init__(self, model: VideoModel, config: VideoModelConfig) -> None:
        super().__init__()
        self.model = model
        self._config = config

    def generate_example_inputs(self) -> dict[str, Tensor]:
        """Returns the arguments of `forward` for a generated clip, by name."""
        config = self._config
        scenes = generate_clip(0, 0, config.image_size, config.context)
        inputs = {"context": to_image_tensor(np.stack([scene.image for scene in scenes])[None])}
        if isinstance(self.model, Svg) and self.model.is_stochastic:
            shape = 1, config.window_length - 1, self.model.config.latent
            inputs["noise"] = torch.randn(shape, generator=create_generator("export"))
        return inputs

    def forward(self, context: Clips, noise: Tensor | None = None) -> dict[str, Tensor]:
        """Returns `frames` from 0 to 1, of shape (1, future, 3, size, size).

        Args:
            context: uint8 frames of shape (1, context, 3, size, size).
            noise: For a stochastic model, as in `Svg.predict`.
        """
        if isinstance(self.model, Svg):
            frames = self.model.predict(context, self._config.future, noise=noise)
        else:
            frames = self.model.predict(context, self._config.future)
        return {"frames": frames / 255}
