"""SVG's DCGAN frame encoder and decoder."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from slotseg.core.types import Images

LEVEL_COUNT = 4
STRIDE = 2**LEVEL_COUNT
_COPY_GATE_BIAS = 2.0


def build_activation(channel_count: int) -> nn.Sequential:
    """Returns batch normalization and a leaky ReLU."""
    return nn.Sequential(nn.BatchNorm2d(channel_count), nn.LeakyReLU(0.2, inplace=True))


def build_upsampling_layers(widths: list[int]) -> nn.ModuleList:
    """Returns a transposed convolution that doubles the size, between each two of `widths`."""
    return nn.ModuleList(
        nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False)
        for inputs, outputs in pairwise(widths)
    )


def list_level_widths(width: int, level_count: int) -> list[int]:
    """Returns the channel count of each level, from fine to coarse."""
    return [width * 2**level for level in range(level_count)]


def unflatten_grid(vectors: Tensor, grid_size: int) -> Tensor:
    """Reshapes (batch, length) to channels-last maps of height and width `grid_size`."""
    return vectors.unflatten(1, (grid_size, grid_size, -1)).permute(0, 3, 1, 2)


class FrameEncoder(nn.Module):
    """Strided convolutions, then a linear layer to one embedding for each frame.

    Args:
        input_channels: The channel count of the input maps.
        level_widths: The channel count of each level, each of which halves the size.
        embedding_dim: The length of the embedding.
        image_size: The height and width of the input maps.
    """

    def __init__(
        self, input_channels: int, level_widths: list[int], embedding_dim: int, image_size: int
    ) -> None:
        super().__init__()
        widths = [input_channels, *level_widths]
        self.levels = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False), build_activation(outputs)
            )
            for inputs, outputs in pairwise(widths)
        )
        cell_count = (image_size // 2 ** len(level_widths)) ** 2
        self.to_embedding = nn.Sequential(
            nn.Linear(widths[-1] * cell_count, embedding_dim, bias=False),
            nn.BatchNorm1d(embedding_dim),
            nn.Tanh(),
        )

    def forward(self, maps: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Encodes frames.

        Args:
            maps: Inputs of shape (batch, input_channels, image_size, image_size).

        Returns:
            Embeddings of shape (batch, embedding_dim), and the skip features from coarse to fine.
        """
        skips = []
        for level in self.levels:
            maps = level(maps)
            skips.append(maps)
        return self.to_embedding(maps.permute(0, 2, 3, 1).flatten(1)), skips[::-1]


class PixelDecoder(nn.Module):
    """SVG's published decoder, which generates the pixels of a frame.

    The skip features have their own convolutions, so that a context frame is projected only once.

    Args:
        width: The channel count of the encoder's first level.
        embedding_dim: The length of the predicted embedding.
        image_size: The height and width of a frame.
        has_copy_gate: Whether a gate blends the output with the frame that gave the skip features.
    """

    def __init__(
        self, width: int, embedding_dim: int, image_size: int, has_copy_gate: bool
    ) -> None:
        super().__init__()
        self._grid_size = image_size // STRIDE
        self._has_copy_gate = has_copy_gate
        widths = [*reversed(list_level_widths(width, LEVEL_COUNT)), 4 if has_copy_gate else 3]
        self.from_embedding = nn.Linear(embedding_dim, widths[0] * self._grid_size**2, bias=False)
        self.activations = nn.ModuleList(map(build_activation, widths[:-1]))
        self.from_hidden = build_upsampling_layers(widths)
        self.from_skips = build_upsampling_layers(widths)
        self.output_bias = nn.Parameter(torch.zeros(3))

    def project_skips(self, skips: list[Tensor]) -> list[Tensor]:
        """Projects the encoder's `skips`, from coarse to fine, to the form that `forward` takes."""
        return [layer(skip) for layer, skip in zip(self.from_skips, skips, strict=True)]

    def forward(self, embeddings: Tensor, skips: list[Tensor], source: Images) -> Tensor:
        """Decodes frames.

        Args:
            embeddings: Predicted embeddings of shape (batch, embedding_dim).
            skips: The result of `project_skips` for `source`.
            source: Context frames of shape (batch, 3, height, width).

        Returns:
            Pixels from 0 to 1, with the shape of `source`.
        """
        hidden = unflatten_grid(self.from_embedding(embeddings), self._grid_size)
        for activation, layer, skip in zip(self.activations, self.from_hidden, skips, strict=True):
            hidden = layer(activation(hidden)).add_(skip)
        pixels = (hidden[:, :3].float() + self.output_bias[:, None, None]).sigmoid()
        if not self._has_copy_gate:
            return pixels
        return pixels.lerp(source / 255, (hidden[:, 3:].float() + _COPY_GATE_BIAS).sigmoid())
