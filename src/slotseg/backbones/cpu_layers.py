"""Frozen layers for a CPU: in bf16, or in 8-bit integers where it has no bf16."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotseg.core.hardware import has_vnni

_MAX_SCORES_PER_CHUNK = 2**19
# oneDNN chooses the layout of packed weights for this many input rows.
_TYPICAL_ROW_COUNT = 256
_INT8_MAX = 127
_INT7_MAX = 63
_ZERO_POINT = 128
# Floats from here on differ by one, so adding it rounds a number into the lowest byte.
_ROUNDING_OFFSET = 2.0**23


class ChunkedAttention(nn.Module):
    """Self-attention in chunks of heads whose scores fit in the processor's cache.

    PyTorch's fused CPU attention gains nothing from bf16, but matrix products do.

    Args:
        attention: A module with the attributes of timm's `Attention`, whose layers are shared.
    """

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.qkv = attention.qkv
        self.proj = attention.proj
        self.q_norm = attention.q_norm
        self.k_norm = attention.k_norm
        self.norm = attention.norm
        self.gate = getattr(attention, "gate", None)
        self._head_count = attention.num_heads
        self._scale = attention.scale

    def forward(self, tokens: Tensor, **_: object) -> Tensor:
        """Maps `tokens` of shape (batch, tokens, width) to the same shape."""
        qkv = self.qkv(tokens).unflatten(2, (3, self._head_count, -1)).permute(2, 3, 0, 1, 4)
        queries, keys, values = qkv.contiguous().flatten(1, 2)
        queries, keys = self.q_norm(queries) * self._scale, self.k_norm(keys)
        chunk_size = max(1, _MAX_SCORES_PER_CHUNK // tokens.shape[1] ** 2)
        chunks = zip(*(part.split(chunk_size) for part in (queries, keys, values)), strict=True)
        outputs = [(query @ key.mT).softmax(2) @ value for query, key, value in chunks]
        heads = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        output = heads.unflatten(0, (self._head_count, -1)).permute(1, 2, 0, 3).flatten(2)
        output = self.norm(output)
        if self.gate is not None:
            output = output * self.gate(tokens).sigmoid()
        return self.proj(output)


class PackedLinear(nn.Module):
    """A frozen bf16 `linear` layer whose weights are reordered for oneDNN once, not per call."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(
            linear.weight.detach(), _TYPICAL_ROW_COUNT
        )
        self._bias = None if linear.bias is None else linear.bias.detach()

    def forward(self, inputs: Tensor) -> Tensor:
        """Maps `inputs` of shape (..., in_features) to (..., out_features)."""
        return torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self._bias, "none", [], "")


class Int8Linear(nn.Module):
    """A frozen `linear` layer in 8-bit integers.

    Each input row has its own scale, so its result never depends on the rest of the batch.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        # Without VNNI, two products are summed in 16 bits, which 7-bit weights cannot overflow.
        max_level = _INT8_MAX if has_vnni() else _INT7_MAX
        weight, scale = _quantize_rows(linear.weight.detach(), max_level)
        input_shape = [_TYPICAL_ROW_COUNT, linear.in_features]
        self._weight = torch.ops.onednn.qlinear_prepack(weight, input_shape)
        self._scale = scale.flatten() / _INT8_MAX
        self._zero_points = torch.zeros(len(scale), dtype=torch.long)
        self._bias = scale.new_zeros(len(scale)) if linear.bias is None else linear.bias.detach()
        # A whole row, since PyTorch vectorises no operation with two scalar operands.
        self._offset = torch.full((linear.in_features,), _ROUNDING_OFFSET + _ZERO_POINT)

    def forward(self, inputs: Tensor) -> Tensor:
        """Maps fp32 `inputs` of shape (..., in_features) to (..., out_features)."""
        maxima = _compute_row_maxima(inputs)
        rounded = torch.addcdiv(self._offset, inputs, maxima, value=_INT8_MAX)
        quantized_inputs = rounded.view(torch.int32).byte(), 1.0, _ZERO_POINT
        quantized_weights = self._weight, self._scale, self._zero_points
        # No bias, an output scale of 1, a zero point of 0, fp32 results and no activation.
        output_options: tuple[Any, ...] = None, 1.0, 0, torch.float32, "none", [], ""
        products = torch.ops.onednn.qlinear_pointwise.default(
            *quantized_inputs, *quantized_weights, *output_options
        )
        return torch.addcmul(self._bias, products, maxima, out=products)


class PatchProjection(nn.Module):
    """A frozen `convolution` whose stride is its kernel size, as a faster matrix product."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self._convolution = convolution

    def forward(self, pixels: Tensor) -> Tensor:
        """Maps `pixels` (batch, 3, height, width) to (batch, channels, rows, columns)."""
        convolution = self._convolution
        height, width = convolution.kernel_size
        patches = pixels.unfold(2, height, height).unfold(3, width, width)
        rows = patches.permute(0, 2, 3, 1, 4, 5).flatten(3)
        return F.linear(rows, convolution.weight.flatten(1), convolution.bias).permute(0, 3, 1, 2)


def _compute_row_maxima(rows: Tensor) -> Tensor:
    """Returns each row's largest magnitude. Two reductions are faster than a copy by `abs`."""
    negated_minima = rows.amin(-1, keepdim=True).neg_()
    return torch.maximum(rows.amax(-1, keepdim=True), negated_minima).clamp_min_(1e-12)


def _quantize_rows(rows: Tensor, max_level: int) -> tuple[Tensor, Tensor]:
    """Returns symmetric int8 levels of `rows`, and the scale of each row."""
    scales = _compute_row_maxima(rows) / max_level
    return (rows * scales.reciprocal()).round_().to(torch.int8), scales
