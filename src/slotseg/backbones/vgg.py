"""The frozen VGG16 of LPIPS and of Perceptual Slot Attention."""

from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

from slotseg.backbones.pretrained import Backbone, create_timm_model, open_weights
from slotseg.core.randomness import SkipInitialization

NAME = "vgg16.tv_in1k"
REPOSITORY = f"timm/{NAME}"
LAYER_NAMES = ("relu1_2", "relu2_2", "relu3_3", "relu4_3", "relu5_3")
LAYER_WIDTHS = (64, 128, 256, 512, 512)

# Indices into timm's `features`, between which the named layers are computed.
_STAGE_BOUNDARIES = (0, 4, 9, 16, 23, 30)


class VggBackbone(Backbone):
    """VGG16's first stages. Its weights are neither trained nor saved with an enclosing model.

    Args:
        layer_count: How many of `LAYER_NAMES` to compute.
        weights: A local safetensors file, or None to download the weights.
        config_key: The dotted key of the config that has this `weights` field, for messages.
    """

    def __init__(self, layer_count: int, weights: Path | None, config_key: str) -> None:
        # Nine tenths of the weights are the classifier's, which are never read.
        with SkipInitialization(), torch.device("meta"):
            vgg = create_timm_model(NAME)
        with open_weights(NAME, weights, config_key) as tensors:
            state = {key: tensors[f"features.{key}"].float() for key in vgg.features.state_dict()}
            vgg.features.load_state_dict(state, assign=True)
        boundaries = pairwise(_STAGE_BOUNDARIES[: layer_count + 1])
        stages = nn.ModuleList(vgg.features[start:end] for start, end in boundaries)
        super().__init__(stages, vgg.pretrained_cfg, config_key)
        self.stages = stages
        for layer in self.modules():
            for name, parameter in list(layer.named_parameters(recurse=False)):
                delattr(layer, name)
                layer.register_buffer(name, parameter.detach().clone(), persistent=False)
        # Otherwise every call would copy the weights into the layout of its input.
        self.stages.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Maps (batch, 3, height, width) pixels from 0 to 255 to one feature map for each layer.

        Layer `i` has shape (batch, `LAYER_WIDTHS[i]`, height / 2**i, width / 2**i).
        """
        activations = [self.normalise(images)]
        for stage in self.stages:
            activations.append(stage(activations[-1]))
        return activations[1:]
