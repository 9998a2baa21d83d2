"""Perceptual Slot Attention, and the pooled control that shows what its slots add."""

from typing import Literal, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from slotseg.backbones.vgg import LAYER_NAMES, LAYER_WIDTHS, VggBackbone
from slotseg.core.config import Config, WeightsPath
from slotseg.core.hardware import disable_autocast
from slotseg.core.types import FeatureGrid, Images, Slots, compute_grid_positions
from slotseg.layers.blocks import build_mlp
from slotseg.layers.slot_attention import SlotAttentionConfig
from slotseg.methods.video_prediction.frame_selection import replace_frames, select_frames

_LAYER_COUNT = 4
_VGG_WIDTHS = LAYER_WIDTHS[:_LAYER_COUNT]

FeatureGrids = list[Float[Tensor, "batch rows columns channels"]]
"""The features of each VGG16 layer, from relu1_2 to relu4_3."""


class PerceptualConfig(Config):
    """How four frozen VGG16 layers are summarized for each frame."""

    kind: Literal["slots", "pooled"] = "slots"
    """`slots` runs slot attention on each layer; `pooled`, the control, takes each layer's mean."""
    grouping: SlotAttentionConfig = SlotAttentionConfig(kind="gaussian", slots=7)
    """The slot attention of each layer. Its width is also that of each layer's summary."""
    recurrent: bool = False
    """Initializes each frame's slots from those of the previous frame."""
    adapter_layers: NonNegativeInt = 0
    """The number of trained, dilated convolutions between each layer and its slot attention."""
    input_size: int | None = Field(None, ge=8)
    """Frames are average-pooled to this height and width before VGG16, which saves time."""
    max_grid_size: (
        PositiveInt | tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] | None
    ) = None
    """Larger feature maps are average-pooled to this size. A list gives one for each layer."""
    weights: WeightsPath | None = None
    """A local safetensors file of timm's VGG16, to use instead of the download."""

    @model_validator(mode="after")
    def _validate_recurrence(self) -> Self:
        if self.recurrent and (self.kind != "slots" or self.grouping.kind != "bo-qsa"):
            raise ValueError("recurrent=true needs kind=slots and grouping.kind=bo-qsa")
        return self

    def build(self) -> "Perception":
        """Returns the untrained module, with VGG16's pretrained weights."""
        return PerceptualSlotAttention(self) if self.kind == "slots" else Perception(self)


class Perception(nn.Module):
    """Summarizes four frozen VGG16 layers in one vector, from each layer's mean feature.

    Args:
        config: The architecture.
        input_dims: The length of the vectors that each layer's head reads.
    """

    def __init__(self, config: PerceptualConfig, input_dims: tuple[int, ...] = _VGG_WIDTHS) -> None:
        super().__init__()
        self._config = config
        self.input_size = config.input_size
        width = config.grouping.width
        self.vgg = VggBackbone(_LAYER_COUNT, config.weights, "model.perception")
        self.heads = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(input_dim), build_mlp(input_dim, 2 * width, width))
            for input_dim in input_dims
        )
        self.output_dim = _LAYER_COUNT * width

    @torch.no_grad()
    def extract_features(self, images: Images) -> FeatureGrids:
        """Runs the frozen VGG16 on `images` of shape (batch, 3, height, width), from 0 to 255."""
        if self.input_size:
            images = F.adaptive_avg_pool2d(images.float(), self.input_size)
        layers = enumerate(self.vgg(images))
        return [self._downsample_layer(*layer).permute(0, 2, 3, 1) for layer in layers]

    def summarize_features(
        self,
        grids: FeatureGrids,
        clip_count: int,
        previous_slots: list[Tensor] | None = None,
        gradient_times: Tensor | None = None,
    ) -> tuple[Float[Tensor, "frames output_dim"], list[Slots]]:
        """Summarizes the frames of some clips.

        Args:
            grids: The result of `extract_features`, with the frames of each clip consecutive.
            clip_count: The number of clips, which are equally long.
            previous_slots: For each layer, the slots of the frame before each clip, of shape
                (clip_count, slots, width). Only a recurrent module reads them.
            gradient_times: The distinct frames of each clip whose slots are differentiable, of
                shape (clip_count, count). By default, all are.

        Returns:
            One vector for each frame, and the slots of each layer, if the module has any.
        """
        means = [grid.flatten(1, 2).mean(1, keepdim=True) for grid in grids]
        return self._pool_sets(means), []

    def _pool_sets(self, sets: list[Tensor]) -> Tensor:
        layers = zip(self.heads, sets, strict=True)
        return torch.cat([head(vectors.float()).mean(1) for head, vectors in layers], 1)

    def _downsample_layer(self, index: int, layer: Tensor) -> Tensor:
        max_size = self._config.max_grid_size
        if isinstance(max_size, tuple):
            max_size = max_size[index]
        if max_size is None and self._config.kind == "pooled":
            max_size = 1
        height, width = (min(size, max_size or size) for size in layer.shape[2:])
        return F.adaptive_avg_pool2d(layer, (height, width))


class _ConvolutionalAdapter(nn.Module):
    """Projects frozen features, and adds the spatial context that separates similar objects."""

    def __init__(self, input_dim: int, width: int, layer_count: int) -> None:
        super().__init__()
        self.projection = nn.Sequential(nn.LayerNorm(input_dim), nn.Linear(input_dim, width))
        self.layers = nn.ModuleList(
            nn.Conv2d(width, width, 3, padding=2**index, dilation=2**index)
            for index in range(layer_count)
        )

    def forward(self, grid: Tensor) -> Tensor:
        maps = self.projection(grid).permute(0, 3, 1, 2)
        for layer in self.layers:
            maps = maps + F.gelu(layer(maps))
        return maps.permute(0, 2, 3, 1)


class PerceptualSlotAttention(Perception):
    """Slot attention on each of four frozen VGG16 layers. Slots compete only within a layer.

    Args:
        config: The architecture.
    """

    def __init__(self, config: PerceptualConfig) -> None:
        width = config.grouping.width
        super().__init__(config, (width,) * _LAYER_COUNT)
        self.adapters = nn.ModuleList()
        self.groupings = nn.ModuleList()
        for input_dim in _VGG_WIDTHS:
            if config.adapter_layers:
                self.adapters.append(_ConvolutionalAdapter(input_dim, width, config.adapter_layers))
                self.groupings.append(config.grouping.build(width))
            else:
                self.adapters.append(nn.Identity())
                self.groupings.append(config.grouping.build(input_dim))

    def forward(self, images: Images) -> dict[str, Slots]:
        """Groups independent images.

        Args:
            images: Pixels from 0 to 255, of shape (batch, 3, height, width).

        Returns:
            The slots of each layer, by the layer's name.
        """
        layers = self._group_layers(self.extract_features(images), len(images))
        return dict(zip(LAYER_NAMES, layers, strict=False))

    def summarize_features(
        self,
        grids: FeatureGrids,
        clip_count: int,
        previous_slots: list[Tensor] | None = None,
        gradient_times: Tensor | None = None,
    ) -> tuple[Float[Tensor, "frames output_dim"], list[Slots]]:
        """Pools each layer's slots, in any order. See `Perception.summarize_features`."""
        layers = self._group_layers(grids, clip_count, previous_slots, gradient_times)
        return self._pool_sets([slots.vectors for slots in layers]), layers

    def _group_layers(
        self,
        grids: FeatureGrids,
        clip_count: int,
        previous_slots: list[Tensor] | None = None,
        gradient_times: Tensor | None = None,
    ) -> list[Slots]:
        is_differentiable = torch.is_grad_enabled()
        if not self._config.recurrent and (gradient_times is None or not is_differentiable):
            return [self._group_frames(index, grid) for index, grid in enumerate(grids)]
        layers = []
        for index, grid in enumerate(grids):
            clips = grid.unflatten(0, (clip_count, -1))
            # Autocast would cache the weights that it casts here, without their gradient function.
            with torch.no_grad(), disable_autocast(clips):
                slots = self._group_clips(index, clips.float(), previous_slots)
            if is_differentiable:
                slots = self._attach_gradients(index, clips, slots, previous_slots, gradient_times)
            layers.append(Slots(slots.vectors.flatten(0, 1), slots.attention.flatten(0, 1)))
        return layers

    def _group_frames(
        self, layer_index: int, grid: Tensor, initial_slots: Tensor | None = None
    ) -> Slots:
        features = self.adapters[layer_index](grid)
        feature_grid = FeatureGrid(features, compute_grid_positions(features))
        return self.groupings[layer_index](feature_grid, initial_slots=initial_slots)

    def _get_first_slots(
        self, layer_index: int, clip_count: int, previous_slots: list[Tensor] | None
    ) -> Tensor:
        if previous_slots:
            return previous_slots[layer_index]
        return self.groupings[layer_index].get_parameter("queries").expand(clip_count, -1, -1)

    def _group_clips(
        self, layer_index: int, clips: Tensor, previous_slots: list[Tensor] | None
    ) -> Slots:
        """Groups the grids of shape (clips, time, ...), and keeps those two axes."""
        if not self._config.recurrent:
            vectors, attention, _ = self._group_frames(layer_index, clips.flatten(0, 1))
            shape = clips.shape[:2]
            return Slots(vectors.unflatten(0, shape), attention.unflatten(0, shape))
        vectors = self._get_first_slots(layer_index, len(clips), previous_slots)
        frames = []
        for grid in clips.unbind(1):
            frames.append(self._group_frames(layer_index, grid, vectors))
            vectors = frames[-1].vectors
        return Slots(
            torch.stack([slots.vectors for slots in frames], 1),
            torch.stack([slots.attention for slots in frames], 1),
        )

    def _attach_gradients(
        self,
        layer_index: int,
        clips: Tensor,
        slots: Slots,
        previous_slots: list[Tensor] | None,
        times: Tensor | None,
    ) -> Slots:
        """Groups the frames at `times` again, differentiably. No gradient passes between frames."""
        clip_count, frame_count = clips.shape[:2]
        if times is None:
            times = torch.arange(frame_count, device=clips.device).expand(clip_count, -1)
        initial_slots = None
        if self._config.recurrent:
            first_slots = self._get_first_slots(layer_index, clip_count, previous_slots)
            all_slots = torch.cat([first_slots[:, None], slots.vectors], 1)
            initial_slots = select_frames(all_slots, times).flatten(0, 1)
        grid = select_frames(clips, times).flatten(0, 1)
        vectors, attention, _ = self._group_frames(layer_index, grid, initial_slots)
        return Slots(
            replace_frames(slots.vectors, times, vectors),
            replace_frames(slots.attention, times, attention),
        )
