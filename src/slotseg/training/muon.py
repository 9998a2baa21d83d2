"""Muon (Jordan et al. 2024), in a precision that the device supports natively.

`torch.optim.Muon` always computes in bf16, which is many times slower where that is emulated.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_NEWTON_SCHULZ_ITERATIONS = 5
_LINEAR_COEFFICIENT = 3.4445
_CUBIC_COEFFICIENT = -4.775
_QUINTIC_COEFFICIENT = 2.0315
_MIN_NORM = 1e-7
# Scales updates to the size of AdamW's, so that one learning rate serves both.
_ADAMW_UPDATE_RMS = 0.2


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose updates are orthogonalised.

    If a group's learning rate is a tensor, its matrices are updated in batches of one shape, with
    no host synchronisation, so that a CUDA graph can capture the step.

    Args:
        groups: Parameter groups of two-dimensional tensors, each with a "weight_decay".
        dtype: The precision of the orthogonalisation.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype = torch.float32) -> None:
        super().__init__(groups, {"lr": 0.0})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Updates the matrices that have gradients. `closure` is not used."""
        for group in self.param_groups:
            learning_rate, weight_decay = group["lr"], group["weight_decay"]
            matrices = [matrix for matrix in group["params"] if matrix.grad is not None]
            for matrix in matrices:
                if not self.state[matrix]:
                    self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
            if not isinstance(learning_rate, Tensor):
                for matrix in matrices:
                    self._update_matrix(matrix, learning_rate, weight_decay)
            elif matrices:
                self._update_in_batches(matrices, learning_rate, weight_decay)

    def _update_matrix(self, matrix: Any, learning_rate: float, weight_decay: float) -> None:
        momentum = self.state[matrix]["momentum_buffer"].lerp_(matrix.grad, 1 - _MOMENTUM)
        update = _orthogonalize_matrices(matrix.grad.lerp(momentum, _MOMENTUM).to(self._dtype))
        matrix.mul_(1 - learning_rate * weight_decay)
        matrix.sub_(update, alpha=learning_rate * _ADAMW_UPDATE_RMS * max(matrix.shape) ** 0.5)

    def _update_in_batches(
        self, matrices: list[Any], learning_rate: Tensor, weight_decay: float
    ) -> None:
        gradients = [matrix.grad for matrix in matrices]
        momenta = [self.state[matrix]["momentum_buffer"] for matrix in matrices]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        directions = torch._foreach_lerp(gradients, momenta, _MOMENTUM)
        indices_by_shape = defaultdict(list)
        for index, matrix in enumerate(matrices):
            indices_by_shape[matrix.shape].append(index)
        targets: list[Tensor] = []
        updates: list[Tensor] = []
        for shape, indices in indices_by_shape.items():
            batch = torch.stack([directions[index] for index in indices]).to(self._dtype)
            step_size = learning_rate * (_ADAMW_UPDATE_RMS * max(shape) ** 0.5)
            updates.extend(
                (_orthogonalize_matrices(batch).float() * step_size).contiguous().unbind()
            )
            targets.extend(matrices[index] for index in indices)
        torch._foreach_mul_(matrices, 1 - learning_rate * weight_decay)
        torch._foreach_sub_(targets, updates)


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Brings the singular values of a matrix, or of each in a batch, near 1 by Newton-Schulz."""
    row_count, column_count = matrices.shape[-2:]
    if row_count > column_count:
        return _orthogonalize_matrices(matrices.mT).mT
    norms = matrices.norm() if matrices.ndim == 2 else matrices.norm(dim=(1, 2), keepdim=True)
    matrices = matrices / norms.clamp_min(_MIN_NORM)
    if matrices.dtype == torch.float32 and column_count > 2 * row_count:
        return _approximate_inverse_root(matrices @ matrices.mT) @ matrices
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        matrices = _evaluate_polynomial(matrices @ matrices.mT) @ matrices
    return matrices


def _approximate_inverse_root(gram: Tensor) -> Tensor:
    """Runs the same iterations on the Gram matrix alone, which bf16 is too coarse for."""
    factor = _evaluate_polynomial(gram)
    product = factor
    for _ in range(_NEWTON_SCHULZ_ITERATIONS - 1):
        gram = factor @ gram @ factor
        factor = _evaluate_polynomial(gram)
        product = factor @ product
    return product


def _evaluate_polynomial(gram: Tensor) -> Tensor:
    multiply_add = torch.addmm if gram.ndim == 2 else torch.baddbmm
    terms = multiply_add(gram, gram, gram, beta=_CUBIC_COEFFICIENT, alpha=_QUINTIC_COEFFICIENT)
    terms.diagonal(dim1=-2, dim2=-1).add_(_LINEAR_COEFFICIENT)
    return terms
