"""The paper's prior, and the rules that find its threshold in a histogram of pair scores."""

from typing import Literal

import numpy as np
import scipy
from pydantic import Field

from slotseg.methods.slots.priors.base import (
    PairScorer,
    PredictorScorer,
    PriorConfig,
    PriorContext,
    score_by_cosine,
)
from slotseg.methods.slots.priors.pairs import Scores

_BIN_COUNT = 100
_SMOOTHING_BINS = 2.0
_MIN_RELATIVE_PROMINENCE = 0.1
# Segments differ in size, so more than one pair in K lies within one of K segments.
_SIZE_IMBALANCE = 2.5
_MAX_POSITIVE_FRACTION = 0.5
_PLAUSIBLE_RATIO = 1.5


class ThresholdPriorConfig(PriorConfig):
    """The weights of the paper's Equation 6: a score less a threshold, scaled and clipped."""

    kind: Literal["predictive", "cosine"] = "predictive"
    """Scores pairs with the feature predictor, or by the cosine of their features."""
    threshold: float | None = Field(None, ge=-1, le=1)
    """A fixed threshold. By default, it is found in the histogram of the scores."""
    joined: float | None = Field(None, gt=0, lt=1)
    """If set, the threshold is the score that this fraction of uniform pairs exceeds."""
    any_valley: bool = False
    """Takes the histogram's deepest valley, as the paper does, whatever fraction it joins."""
    slope: float = Field(10.0, gt=0)
    """Multiplies a score's distance from the threshold, before clipping to [-1, 1]."""

    def build_scorer(self, context: PriorContext) -> PairScorer:
        """Returns the predictor's score, training the predictor if necessary, or the cosine."""
        predictor = context.train_predictor() if self.kind == "predictive" else None
        if predictor is None:
            return score_by_cosine
        return PredictorScorer(predictor)

    def choose_threshold(self, histogram: np.ndarray, slot_count: int) -> float:
        """Returns `threshold`, or else the quantile for `joined`, or else `find_threshold`'s."""
        if self.threshold is not None:
            return self.threshold
        if self.joined:
            return find_upper_quantile(histogram, self.joined)
        return find_threshold(histogram, slot_count, self.any_valley)

    def compute_weights(self, scores: Scores, threshold: float) -> Scores:
        """Returns weights in [-1, 1], of the shape of `scores`."""
        return ((scores - threshold) * self.slope).clamp(-1, 1)


def compute_score_histogram(scores: np.ndarray) -> np.ndarray:
    """Counts `scores` in 100 bins from -1 to 1."""
    return np.histogram(np.clip(scores, -1, 1), _BIN_COUNT, (-1, 1))[0]


def find_valleys(histogram: np.ndarray) -> np.ndarray:
    """Returns the bin of each valley between two peaks, the most prominent first."""
    density = scipy.ndimage.gaussian_filter1d(histogram.astype(float), _SMOOTHING_BINS)
    min_prominence = _MIN_RELATIVE_PROMINENCE * density.max()
    valleys, properties = scipy.signal.find_peaks(-density, prominence=min_prominence)
    return valleys[np.argsort(-properties["prominences"])]


def find_threshold(histogram: np.ndarray, slot_count: int, any_valley: bool = False) -> float:
    """Returns the valley between two peaks, or else the quantile that suits the slot count.

    Args:
        histogram: The result of `compute_score_histogram` for uniform pairs.
        slot_count: The number of slots.
        any_valley: Accepts every valley. Otherwise a valley must join about as many pairs as
            `slot_count` segments would, since others may only separate objects from background.
    """
    edges, fractions_above = _compute_survival_function(histogram)
    expected_fraction = min(_SIZE_IMBALANCE / slot_count, _MAX_POSITIVE_FRACTION)
    for valley in find_valleys(histogram):
        ratio = fractions_above[valley] / expected_fraction
        if any_valley or 1 / _PLAUSIBLE_RATIO <= ratio <= _PLAUSIBLE_RATIO:
            return float(edges[valley : valley + 2].mean())
    return find_upper_quantile(histogram, expected_fraction)


def find_upper_quantile(histogram: np.ndarray, fraction: float) -> float:
    """Returns the score that `fraction` of the pairs in `histogram` exceed."""
    edges, fractions_above = _compute_survival_function(histogram)
    return float(np.interp(-fraction, -fractions_above, edges))


def _compute_survival_function(histogram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bin edges, and the fraction of the scores above each."""
    edges = np.linspace(-1, 1, len(histogram) + 1)
    return edges, 1 - np.concatenate([[0], histogram.cumsum()]) / histogram.sum()
