"""ALOE: one transformer over a class token, the slots, and the tokens of a question."""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from slotseg.core.config import Config
from slotseg.layers.blocks import build_mlp, build_transformer

MAX_TOKENS = 80
PADDING_ID = 0
_HEAD_DIM = 32


class AloeConfig(Config):
    """The transformer that answers questions."""

    width: int = Field(256, gt=0, multiple_of=_HEAD_DIM)
    """The token dimension. There is one attention head for each 32 channels."""
    layers: PositiveInt = 8
    """The number of transformer layers."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """The dropout probability in the transformer."""
    slot_noise: float = Field(0.0, ge=0)
    """The deviation of Gaussian noise on the standardised slots, in training."""


class Aloe(nn.Module):
    """Classifies a question and the slots of its image into a fixed set of answers.

    Args:
        config: The transformer's size.
        word_count: The vocabulary size, without the padding id.
        answer_count: The number of answer classes.
        slot_dim: The slot dimension, or None for the question-only baseline.
    """

    def __init__(
        self, config: AloeConfig, word_count: int, answer_count: int, slot_dim: int | None
    ) -> None:
        super().__init__()
        width = config.width
        self._slot_noise = config.slot_noise
        self.class_token = nn.Parameter(torch.randn(1, 1, width))
        self.word_embedding = nn.Embedding(word_count + 1, width, PADDING_ID)
        # This also encodes the token type of words, as the last bias below does for slots.
        self.position_embedding = nn.Parameter(0.3 * torch.randn(MAX_TOKENS, width))
        self.slot_projection = None
        if slot_dim:
            self.slot_projection = nn.Sequential(
                nn.BatchNorm1d(slot_dim, affine=False),
                build_mlp(slot_dim, 2 * width, width),
                nn.LayerNorm(width),
            )
        head_count = width // _HEAD_DIM
        self.transformer = build_transformer(width, config.layers, head_count, config.dropout)
        self.classifier = build_mlp(width, 2 * width, answer_count)

    def forward(self, token_ids: Tensor, slots: Tensor) -> Tensor:
        """Computes the answer logits.

        Args:
            token_ids: Integers of shape (batch, tokens), padded with `PADDING_ID`.
            slots: Floats of shape (batch, slots, slot_dim). The baseline ignores them.

        Returns:
            fp32 logits of shape (batch, answers).
        """
        prefix = self.class_token.expand(len(token_ids), -1, -1)
        if self.slot_projection is not None:
            vectors = slots.flatten(0, 1)
            if self.training and self._slot_noise:
                vectors = vectors + self._slot_noise * vectors.std(0) * torch.randn_like(vectors)
            slot_tokens = self.slot_projection(vectors).unflatten(0, slots.shape[:2])
            prefix = torch.cat([prefix, slot_tokens], 1)
        words = self.word_embedding(token_ids) + self.position_embedding[: token_ids.shape[1]]
        prefix_mask = token_ids.new_zeros(prefix.shape[:2], dtype=torch.bool)
        padding_mask = torch.cat([prefix_mask, token_ids == PADDING_ID], 1)
        hidden = self.transformer(torch.cat([prefix, words], 1), src_key_padding_mask=padding_mask)
        return self.classifier(hidden[:, 0]).float()
