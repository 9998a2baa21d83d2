"""The sources of a training step's weighted pairs: stored scores, or the batch's own features."""

from collections.abc import Callable
from itertools import batched
from typing import NamedTuple

import torch
from torch import Tensor, nn

from slotseg.core.progress import track_progress
from slotseg.core.randomness import create_generator
from slotseg.core.types import Batch, Masks
from slotseg.layers.pair_loss import (
    PairPositions,
    compute_pair_loss,
    compute_weighted_distance,
    sample_pair_positions,
)
from slotseg.methods.slots.config import PairLossConfig
from slotseg.methods.slots.priors.base import PairScorer
from slotseg.methods.slots.priors.pairs import Pairs, PairsConfig, Scores

# Image i has the positions of set i modulo this count, so that only its scores are stored.
_POSITION_SET_COUNT = 256


class ScoredPairs(NamedTuple):
    """Some of the stored pairs of each image in a batch."""

    positions: PairPositions
    """Shape (batch, pairs, 2, 2)."""
    scores: Tensor
    """Shape (batch, pairs)."""


class LivePairLoss(nn.Module):
    """Scores new pairs in each step. The adapter has the teacher's features in its batch anyway.

    Args:
        scorer: The prior's scores.
        compute_weights: The prior's weights of those scores.
        pairs: The pairs of each image.
    """

    def __init__(
        self, scorer: PairScorer, compute_weights: Callable[[Scores], Scores], pairs: PairsConfig
    ) -> None:
        super().__init__()
        self._scorer = scorer
        self._compute_weights = compute_weights
        self._pairs = pairs

    def load_pairs(self, indices: list[int], generator: torch.Generator) -> None:
        """Loads nothing."""

    def compute_loss(self, masks: Masks, batch: Batch, loaded_pairs: None = None) -> Tensor:
        """Returns the pair loss of masks (batch, slots, height, width)."""
        memberships = masks.permute(0, 2, 3, 1)
        pairs = self._pairs.sample_pairs(memberships)
        with torch.no_grad():
            weights = self._compute_weights(self._scorer(batch, pairs))
        return compute_weighted_distance(*pairs.sample_grid(memberships), weights)


class StoredPairLoss:
    """Samples pairs that were scored before training, so that a step runs no teacher or predictor.

    Args:
        scores: The result of `compute_pair_scores`.
        compute_weights: The prior's weights of those scores.
        config: The pairs that were scored, and how many a step takes.
    """

    def __init__(
        self, scores: Tensor, compute_weights: Callable[[Scores], Scores], config: PairLossConfig
    ) -> None:
        self._scores = scores
        self._compute_weights = compute_weights
        self._positions = generate_position_sets(config)
        self._count = config.pairs.count

    def load_pairs(self, indices: list[int], generator: torch.Generator) -> ScoredPairs:
        """Returns a random window of the pairs of the images at `indices`. Pairs are i.i.d."""
        start_count = self._scores.shape[1] - self._count + 1
        start = int(torch.randint(start_count, (), generator=generator))
        window = slice(start, start + self._count)
        image_indices = torch.tensor(indices)
        positions = self._positions[:, window].index_select(0, image_indices % _POSITION_SET_COUNT)
        return ScoredPairs(positions, self._scores[:, window].index_select(0, image_indices))

    def compute_loss(self, masks: Masks, batch: Batch, loaded_pairs: ScoredPairs) -> Tensor:
        """Returns the pair loss of masks (batch, slots, height, width) on `loaded_pairs`."""
        weights = self._compute_weights(loaded_pairs.scores.float()[..., None])[..., 0]
        return compute_pair_loss(masks, loaded_pairs.positions, weights)


def generate_position_sets(config: PairLossConfig) -> PairPositions:
    """Returns the positions of the stored pairs, of shape (sets, config.stored_count, 2, 2)."""
    return sample_pair_positions(
        _POSITION_SET_COUNT,
        config.stored_count,
        config.pairs.near_fraction,
        config.pairs.near_deviation,
        create_generator("stored pairs"),
    )


@torch.no_grad()
def compute_pair_scores(
    score_images: Callable[[list[int], Pairs], Scores],
    image_count: int,
    config: PairLossConfig,
    batch_size: int,
) -> Tensor:
    """Scores the stored pairs of every image.

    Args:
        score_images: Scores CPU pairs in the images at some indices.
        image_count: The number of images.
        config: The pairs.
        batch_size: The number of images to score at once.

    Returns:
        fp16 scores of shape (image_count, config.stored_count), on the CPU.
    """
    position_sets = generate_position_sets(config)
    scores = torch.empty(image_count, config.stored_count, dtype=torch.float16)
    progress = track_progress(range(image_count), "Scoring pairs", image_count)
    for indices in map(list, batched(progress, batch_size)):
        pairs = Pairs.from_positions(position_sets[torch.tensor(indices) % _POSITION_SET_COUNT])
        scores[indices] = score_images(indices, pairs)[..., 0].half().cpu()
    return scores
