"""The priors of STEGO and SmooSeg."""

from typing import Literal

import numpy as np
import torch.nn.functional as F

from slotseg.core.hardware import disable_autocast
from slotseg.core.types import Batch
from slotseg.layers.pair_loss import compute_cosine
from slotseg.methods.slots.priors.base import PairScorer, PriorConfig, PriorContext
from slotseg.methods.slots.priors.pairs import Pairs, Scores


class CentredPriorConfig(PriorConfig):
    """The within-image terms of STEGO and SmooSeg: a centred cosine, less a shift."""

    kind: Literal["centred"] = "centred"
    """Selects this prior."""
    shift: float = 0.18
    """Is subtracted from each centred cosine. STEGO uses 0.18, and SmooSeg -0.02."""

    def build_scorer(self, context: PriorContext) -> PairScorer:
        """Returns `score_by_centred_cosine`."""
        return score_by_centred_cosine

    def choose_threshold(self, histogram: np.ndarray, slot_count: int) -> float:
        """Returns `shift`."""
        return self.shift


def score_by_centred_cosine(batch: Batch, pairs: Pairs) -> Scores:
    """Returns each pair's cosine, less the mean cosine of its first point with all patches."""
    assert batch.teacher is not None
    features = batch.teacher.features
    first, second = pairs.sample_grid(features)
    with disable_autocast(features):
        mean_feature = features.float().mean((1, 2), keepdim=True)
        mean_cosine = (F.normalize(first, dim=-1) * mean_feature).sum(-1)
    return compute_cosine(first, second) - mean_cosine
