"""How well a pair score predicts that two points lie on one object."""

import numpy as np
import scipy


def compute_roc_auc(scores: np.ndarray, is_positive: np.ndarray) -> float | None:
    """Returns the area under the ROC curve, or None unless both classes occur.

    Args:
        scores: Of shape (pairs,).
        is_positive: Booleans of the same shape.
    """
    positives, negatives = scores[is_positive], scores[~is_positive]
    if not len(positives) or not len(negatives):
        return None
    statistic = scipy.stats.mannwhitneyu(positives, negatives, method="asymptotic").statistic
    return float(statistic / (len(positives) * len(negatives)))
