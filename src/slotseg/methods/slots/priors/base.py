"""The interface of a prior: it scores pairs of points, and turns scores into signed weights."""

from collections.abc import Callable
from typing import Literal, Protocol

import numpy as np
from torch import nn

from slotseg.core.config import Config
from slotseg.core.hardware import Hardware
from slotseg.core.types import Batch
from slotseg.layers.pair_loss import compute_cosine
from slotseg.methods.slots.priors.pairs import Pairs, Scores
from slotseg.methods.slots.priors.predictor import Predictor

PairScorer = Callable[[Batch, Pairs], Scores]
"""Scores pairs of points, given the images and the teacher's features."""


class PriorContext(Protocol):
    """What a prior can request from its run."""

    hardware: Hardware

    def train_predictor(self) -> Predictor | None:
        """Returns the feature predictor, training it as a stage; None if there is one image."""


class PriorConfig(Config):
    """The base of a prior. By default, it scores a pair by the cosine of the teacher's features."""

    kind: str
    """Selects the prior."""

    @property
    def needs_teacher(self) -> bool:
        """Whether the scorer reads `batch.teacher`."""
        return True

    @property
    def needs_images(self) -> bool:
        """Whether the scorer reads `batch.images`."""
        return False

    def build_scorer(self, context: PriorContext) -> PairScorer:
        """Returns a function from a `Batch` and its `Pairs` to scores (batch, first, second).

        Args:
            context: Holds the hardware, and trains the feature predictor on request.
        """
        return score_by_cosine

    def choose_threshold(self, histogram: np.ndarray, slot_count: int) -> float:
        """Returns the threshold for `compute_weights`, which the run records.

        Args:
            histogram: Counts of the scores of uniform pairs, in 100 bins from -1 to 1.
            slot_count: The number of slots.
        """
        return 0.0

    def compute_weights(self, scores: Scores, threshold: float) -> Scores:
        """Returns a weight for each score: positive joins a pair, and negative separates it.

        Args:
            scores: The scorer's output, of shape (batch, first, second).
            threshold: The value that `choose_threshold` returned.
        """
        return scores - threshold


class NoPriorConfig(PriorConfig):
    """No prior: reconstruction alone trains the model."""

    kind: Literal["none"] = "none"
    """Selects no prior."""

    @property
    def needs_teacher(self) -> bool:
        """False."""
        return False


def score_by_cosine(batch: Batch, pairs: Pairs) -> Scores:
    """Returns the cosine of each pair's teacher features, of shape (batch, first, second)."""
    assert batch.teacher is not None
    return compute_cosine(*pairs.sample_grid(batch.teacher.features))


class PredictorScorer(nn.Module):
    """A `PairScorer` that is a module, so that its predictor moves with a task.

    Args:
        predictor: The trained predictor.
    """

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor = predictor

    def forward(self, batch: Batch, pairs: Pairs) -> Scores:
        """Returns the predictor's score of each pair, of shape (batch, first, second)."""
        assert batch.teacher is not None
        return self.predictor.score_pairs(*pairs.sample_points(batch.teacher))
