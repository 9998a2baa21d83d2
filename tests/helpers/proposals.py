"""Exact patch proposals for known label maps."""

import numpy as np
import torch

from slotseg.methods.instance.head import PatchProposals


def build_exact_proposals(patch_labels):
    """Returns proposals that match a grid of labels, in which 0 is the background."""
    labels = torch.tensor(np.ascontiguousarray(patch_labels))
    boxes = torch.zeros(int(labels.max()) + 1, 4)
    for label in labels.unique():
        rows, columns = torch.where(labels == label)
        boxes[label] = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    keys = torch.eye(len(boxes))[labels.flatten()][None]
    return PatchProposals(
        objectness=torch.where(labels.flatten() > 0, 9.0, -9.0)[None],
        keys=keys,
        boxes=boxes[labels.flatten()][None],
        kernels=keys[..., :1],
        mask_features=torch.zeros(1, 1, 4 * labels.shape[0], 4 * labels.shape[1]),
        features=keys,
    )


def generate_square_labels(object_count, seed=0):
    """Returns a 12 x 15 label map with `object_count` squares of 3 x 3."""
    labels = np.zeros((4, 5), int)
    cells = np.random.default_rng(seed).permutation(20)[:object_count]
    labels.flat[cells] = np.arange(1, object_count + 1)
    return labels.repeat(3, 0).repeat(3, 1)
