"""The learning rate and the order of the data, as pure functions of the step."""

import math
from functools import lru_cache
from typing import Self

import torch
from pydantic import Field
from torch import Tensor

from slotseg.core.config import Config
from slotseg.core.randomness import create_generator

_FINAL_LEARNING_RATE_FRACTION = 0.01
# Sessions that share a process each need the permutations of up to two epochs.
_CACHED_PERMUTATIONS = 64


class TrainConfig(Config):
    """The schedule and the optimiser of one training stage."""

    execution_fields = frozenset({"compile", "cuda_graph", "validate_every"})

    steps: int = Field(ge=0)
    """The number of weight updates."""
    max_epochs: int | None = Field(None, ge=1)
    """Lowers `steps` to this many passes over the data, so that a small set is not memorised."""
    batch_size: int = Field(ge=1)
    """The number of examples in one step, over all processes."""
    accumulate: int = Field(1, ge=1)
    """Splits each batch into this many micro-batches, to save memory."""
    compile: bool = False
    """Uses torch.compile, which takes minutes at the start and needs a C++ compiler."""
    cuda_graph: bool = False
    """Replays each step as one CUDA graph, which removes the launch overhead of small models."""
    learning_rate: float = Field(gt=0)
    """The peak learning rate. After the warm-up, it decays along a cosine to a hundredth."""
    muon: bool = False
    """Updates weight matrices with Muon, which converges in fewer steps than AdamW."""
    weight_decay: float = Field(0.01, ge=0)
    """The decoupled weight decay of parameters with two or more dimensions."""
    warmup: float = Field(0.05, ge=0, le=1)
    """The fraction of the steps over which the learning rate rises linearly."""
    clip_norm: float = Field(1.0, gt=0)
    """The maximum norm of the whole gradient."""
    select_best_every: int | None = Field(None, ge=1)
    """Computes the loss on held-out examples at this step interval, and keeps the best weights."""
    validate_every: int | None = Field(None, ge=1)
    """Logs validation scores and example images at this step interval. It changes no weight."""

    def limit_to_max_epochs(self, example_count: int) -> Self:
        """Returns a copy with at most `max_epochs` epochs of `example_count` examples as steps."""
        if self.max_epochs is None:
            return self
        max_steps = math.ceil(self.max_epochs * example_count / self.batch_size)
        return self.replace(steps=min(self.steps, max_steps))

    def compute_learning_rate(self, step: int) -> float:
        """Returns the learning rate of `step`, which counts from 0."""
        warmup_factor = min(1.0, (step + 1) / max(1.0, self.warmup * self.steps))
        cosine = (1 + math.cos(math.pi * step / self.steps)) / 2
        decay_factor = _FINAL_LEARNING_RATE_FRACTION + (1 - _FINAL_LEARNING_RATE_FRACTION) * cosine
        return self.learning_rate * warmup_factor * decay_factor


def get_batch_indices(seed: int, step: int, batch_size: int, example_count: int) -> list[int]:
    """Returns the example indices of one step. Batches run through one permutation per epoch.

    Args:
        seed: Selects the permutations.
        step: The index of the batch, from 0.
        batch_size: The number of indices to return.
        example_count: The number of examples in an epoch.
    """
    indices: list[int] = []
    epoch, offset = divmod(step * batch_size, example_count)
    while (missing_count := batch_size - len(indices)) > 0:
        permutation = _create_permutation(seed, epoch, example_count)
        indices += permutation[offset : offset + missing_count].tolist()
        epoch, offset = epoch + 1, 0
    return indices


@lru_cache(maxsize=_CACHED_PERMUTATIONS)
def _create_permutation(seed: int, epoch: int, example_count: int) -> Tensor:
    return torch.randperm(example_count, generator=create_generator(seed, "order", epoch))
