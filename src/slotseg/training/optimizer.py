"""Updates the weights with AdamW and, where the config asks for it, the matrices with Muon."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from slotseg.core.hardware import Hardware
from slotseg.training.muon import Muon
from slotseg.training.schedule import TrainConfig

_MIN_MUON_DIMENSION = 16
# These precede the parameter indices in a checkpoint's keys.
_ADAMW_PREFIX = ""
_MUON_PREFIX = "muon"

Moments = dict[str, dict[str, Tensor]]
"""The optimiser state: named tensors for each parameter."""


class ModelOptimizer:
    """The optimisers of all trainable parameters of one model.

    Args:
        model: The model, already on its device.
        config: Gives the weight decay, and whether to use Muon and a CUDA graph.
        get_learning_rate_scale: Maps a parameter's name to a factor on its learning rate.
        hardware: Decides the precision of Muon.
    """

    def __init__(
        self,
        model: nn.Module,
        config: TrainConfig,
        get_learning_rate_scale: Callable[[str], float],
        hardware: Hardware,
    ) -> None:
        self._model = model
        self._matrix_views: list[tuple[nn.Parameter, Tensor]] = []
        adamw_tensors: dict[tuple[float, float], list[Tensor]] = defaultdict(list)
        muon_tensors: dict[tuple[float, float], list[Tensor]] = defaultdict(list)
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                continue
            weight_decay = config.weight_decay if parameter.ndim > 1 else 0.0
            group_key = get_learning_rate_scale(name), weight_decay
            if config.muon and (matrix := _view_as_matrix(parameter)) is not None:
                self._matrix_views.append((parameter, matrix))
                muon_tensors[group_key].append(matrix)
            else:
                adamw_tensors[group_key].append(parameter)
        self._optimizers: dict[str, torch.optim.Optimizer] = {}
        if adamw_tensors:
            is_capturable = config.cuda_graph and hardware.device.type == "cuda"
            self._optimizers[_ADAMW_PREFIX] = torch.optim.AdamW(
                _build_groups(adamw_tensors), fused=True, capturable=is_capturable
            )
        if muon_tensors:
            dtype = torch.bfloat16 if hardware.precision == "bf16" else torch.float32
            self._optimizers[_MUON_PREFIX] = Muon(_build_groups(muon_tensors), dtype)

    def step(self, learning_rate: float | Tensor) -> None:
        """Updates the weights, and clears their gradients.

        Args:
            learning_rate: A number or, for a CUDA graph, a scalar tensor on the model's device.
        """
        for parameter, matrix in self._matrix_views:
            matrix.grad = None if parameter.grad is None else parameter.grad.reshape(matrix.shape)
        for optimizer in self._optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = group["scale"] * learning_rate
            optimizer.step()
        self._model.zero_grad()
        for _, matrix in self._matrix_views:
            matrix.grad = None

    def get_moments(self) -> Moments:
        """Returns the live state tensors of each parameter that has been updated."""
        return {
            f"{prefix}{index}": tensors
            for prefix, optimizer in self._optimizers.items()
            for index, tensors in optimizer.state_dict()["state"].items()
        }

    def load_moments(self, moments: Mapping[str, dict[str, Tensor]]) -> None:
        """Restores the result of `get_moments`. Further keys in `moments` are ignored."""
        for prefix, optimizer in self._optimizers.items():
            parameter_count = sum(len(group["params"]) for group in optimizer.param_groups)
            keys = {index: f"{prefix}{index}" for index in range(parameter_count)}
            state = {index: moments[key] for index, key in keys.items() if key in moments}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _view_as_matrix(parameter: nn.Parameter) -> Tensor | None:
    """Returns a two-dimensional view for Muon, or None if the parameter is too thin for it."""
    row_count = len(parameter) if parameter.ndim else 1
    if min(row_count, parameter.numel() // row_count) < _MIN_MUON_DIMENSION:
        return None
    return parameter.detach().view(row_count, -1)


def _build_groups(tensors: Mapping[tuple[float, float], list[Tensor]]) -> list[dict[str, Any]]:
    return [
        {"params": members, "scale": scale, "weight_decay": weight_decay}
        for (scale, weight_decay), members in tensors.items()
    ]
