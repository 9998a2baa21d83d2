"""Everything that changes during training, and its form in a checkpoint."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from slotseg.training.optimizer import ModelOptimizer


class TrainingState:
    """The weights, the optimiser state, the step count and the best weights so far.

    Attributes:
        model: The module that is trained.
        optimizer: Its optimiser.
        step_count: The number of completed steps.
    """

    def __init__(self, model: nn.Module, optimizer: ModelOptimizer) -> None:
        self.model = model
        self.optimizer = optimizer
        self.step_count = 0
        self._best_weights: dict[str, Tensor] = {}
        self._best_loss = float("inf")

    def update_best_weights(self, loss: float) -> None:
        """Keeps a copy of the current weights if their held-out `loss` is the lowest so far."""
        if loss < self._best_loss:
            weights = self.model.state_dict()
            self._best_weights = {name: tensor.clone() for name, tensor in weights.items()}
            self._best_loss = loss

    def restore_best_weights(self) -> None:
        """Loads the best weights into the model, if any were kept."""
        if self._best_weights:
            self.model.load_state_dict(self._best_weights)

    def to_checkpoint(self) -> dict[str, Tensor]:
        """Returns the state under keys of the form "group/name", without copying the tensors."""
        progress = {
            "step": torch.tensor(self.step_count),
            "best_loss": torch.tensor(self._best_loss, dtype=torch.float64),
        }
        groups = {
            "progress": progress,
            "model": self.model.state_dict(),
            "best": self._best_weights,
            **self.optimizer.get_moments(),
        }
        return {
            f"{group_name}/{name}": tensor
            for group_name, tensors in groups.items()
            for name, tensor in tensors.items()
        }

    def load_checkpoint(self, checkpoint: dict[str, Tensor]) -> None:
        """Restores the state from `checkpoint`, a result of `to_checkpoint`."""
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in checkpoint.items():
            group_name, name = key.split("/")
            groups[group_name][name] = tensor
        self.step_count = int(groups["progress"]["step"])
        self._best_loss = float(groups["progress"]["best_loss"])
        self._best_weights = groups["best"]
        self.model.load_state_dict(groups["model"])
        self.optimizer.load_moments(groups)
