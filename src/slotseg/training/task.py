"""The interface between a method and the training loop."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn


class Task(nn.Module, ABC):
    """A model with its data and its losses. Submodules other than `model` are frozen."""

    model: nn.Module
    """The module that is trained and saved."""
    example_count: int
    """The number of training examples."""
    label = "Training"
    """The name of the stage in progress messages."""
    is_slow_to_load = False
    """Whether one thread loads batches too slowly to keep a GPU busy."""

    @abstractmethod
    def load_batch(self, indices: list[int], generator: torch.Generator, /) -> Any:
        """Loads examples, in a background thread or process.

        Args:
            indices: Example indices below `example_count`.
            generator: The only source of randomness that may be used.

        Returns:
            A tensor, or tuples of tensors and None. The loop copies them to the device.
        """

    @abstractmethod
    def forward(self, batch: Any, progress: Tensor) -> dict[str, Tensor]:
        """Computes the losses, without waiting for the device.

        Args:
            batch: The result of `load_batch`, on the device.
            progress: A scalar that runs from 0 to 1 over the steps. It is a tensor, so that
                compiled code and CUDA graphs stay valid when it changes.

        Returns:
            Scalar losses by name. Their sum is minimised.
        """

    def compute_validation_loss(self) -> float:
        """Returns the loss on held-out examples, by which `select_best_every` selects weights."""
        raise NotImplementedError(f"{type(self).__name__} holds no examples out")

    def get_learning_rate_scale(self, parameter_name: str) -> float:
        """Returns the factor on the learning rate of the parameter `parameter_name` of `model`."""
        return 1.0
