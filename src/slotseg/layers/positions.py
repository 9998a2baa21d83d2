"""Positional encodings of (x, y) coordinates in [-1, 1]."""

import torch
from torch import Tensor, nn

_OCTAVE_COUNT = 6
POSITION_ENCODING_WIDTH = 4 * _OCTAVE_COUNT
# Higher frequencies start smaller, so that nearby positions start with similar embeddings.
_INITIAL_OCTAVE_GAINS = (1.0, 0.3, 0.1)


def encode_positions(positions: Tensor, octave_count: int = _OCTAVE_COUNT) -> Tensor:
    """Returns the Fourier encoding, of shape (..., 4 * octave_count), of positions (..., 2)."""
    octaves = 2.0 ** torch.arange(octave_count, device=positions.device)
    return encode_sinusoids(positions, octaves)


def encode_sinusoids(positions: Tensor, frequencies: Tensor) -> Tensor:
    """Returns the sines and cosines of each coordinate at each frequency.

    Args:
        positions: Coordinates of shape (..., 2).
        frequencies: Half-periods across the image, of shape (count,).

    Returns:
        The encoding, of shape (..., 4 * count).
    """
    angles = (positions[..., None] * frequencies * (torch.pi / 2)).flatten(-2)
    return torch.cat([angles.sin(), angles.cos()], -1)


class FourierPositionEmbedding(nn.Linear):
    """A learned linear map of a low-frequency Fourier encoding.

    Args:
        width: The width of the embedding.
    """

    def __init__(self, width: int) -> None:
        super().__init__(4 * len(_INITIAL_OCTAVE_GAINS), width, bias=False)
        nn.init.normal_(self.weight, std=0.5)
        self.weight.data *= torch.tensor(_INITIAL_OCTAVE_GAINS).repeat(4)

    def forward(self, positions: Tensor) -> Tensor:
        """Maps positions of shape (..., 2) to (..., width)."""
        return super().forward(encode_positions(positions, len(_INITIAL_OCTAVE_GAINS)))


def build_position_embedding(width: int, is_linear: bool) -> nn.Module:
    """Builds a module that maps positions of shape (..., 2) to (..., width).

    Args:
        width: The width of the embedding.
        is_linear: Selects a linear map of the coordinates. Slot-relative coordinates need it: they
            leave [-1, 1], where a Fourier encoding aliases.
    """
    if is_linear:
        return nn.Linear(2, width)
    return FourierPositionEmbedding(width)
