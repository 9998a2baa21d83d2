"""The video prediction recipes."""

from collections.abc import Callable
from functools import partial

from slotseg.layers.slot_attention import SlotAttentionConfig
from slotseg.methods.video_prediction.config import (
    SlotPairLossConfig,
    VideoConfig,
    VideoInferenceConfig,
    VideoTrainingConfig,
)
from slotseg.methods.video_prediction.flow import FlowConfig
from slotseg.methods.video_prediction.perceptual import PerceptualConfig
from slotseg.methods.video_prediction.svg import SvgConfig
from slotseg.training.schedule import TrainConfig

PAPER_ROWS = {
    "svg-lp": None,
    "vgg-control": PerceptualConfig(kind="pooled"),
    "perceptual-slots": PerceptualConfig(kind="slots"),
}
OBJECT_SLOTS_ROW = "object-slots"
ROWS = (*PAPER_ROWS, OBJECT_SLOTS_ROW)


def build_quick_video_recipe() -> VideoConfig:
    """A deterministic flow model on whole frames, which trains in minutes on a CPU."""
    train = TrainConfig(steps=4500, batch_size=8, learning_rate=6e-3, weight_decay=0.1, muon=True)
    return VideoConfig(model=FlowConfig(), training=VideoTrainingConfig(train=train))


def build_bair_recipe(row: str) -> VideoConfig:
    """A row of the Perceptual Slot Attention paper, with its published size and schedule."""
    # The paper trains for 600 epochs of 300 steps with Adam, which has no weight decay.
    train = TrainConfig(steps=180_000, batch_size=100, learning_rate=2e-3, weight_decay=0)
    return VideoConfig(
        model=SvgConfig(width=64, decoder="pixels", perception=PAPER_ROWS[row]),
        inference=VideoInferenceConfig(samples=100),
        training=VideoTrainingConfig(cache_features=False, train=train),
    )


def build_comparison_recipe(row: str) -> VideoConfig:
    """A row of the comparison with the paper: its loss and feedback, with the flow decoder."""
    model = SvgConfig(
        width=16, embedding_dim=64, lstm_hidden_dim=128, perception=_build_small_perception(row)
    )
    training = VideoTrainingConfig(
        reconstructed_frames=2,
        pair_loss=SlotPairLossConfig() if row == OBJECT_SLOTS_ROW else None,
        train=TrainConfig(steps=1250, batch_size=16, learning_rate=4e-3, weight_decay=0, muon=True),
    )
    return VideoConfig(model=model, training=training)


def _build_small_perception(row: str) -> PerceptualConfig | None:
    if row == OBJECT_SLOTS_ROW:
        grouping = SlotAttentionConfig(kind="bo-qsa", slots=12, width=32, iterations=2, unroll=True)
        return PerceptualConfig(
            grouping=grouping,
            recurrent=True,
            adapter_layers=2,
            input_size=32,
            max_grid_size=(8, 16, 8, 4),
        )
    published = PAPER_ROWS[row]
    if published is None:
        return None
    return published.replace(
        grouping=published.grouping.replace(width=32), input_size=32, max_grid_size=8
    )


def build_packaged_recipe() -> VideoConfig:
    """The packaged model: the comparison's SVG-LP row, trained for longer."""
    config = build_comparison_recipe("svg-lp")
    training = config.training.replace(train=config.training.train.replace(steps=2500))
    return config.replace(training=training)


RECIPES: dict[str, Callable[[], VideoConfig]] = {
    "quick-video": build_quick_video_recipe,
    "video-scenes": build_packaged_recipe,
    **{f"bair/{row}": partial(build_bair_recipe, row) for row in PAPER_ROWS},
    **{f"scenes/{row}": partial(build_comparison_recipe, row) for row in ROWS},
    **{f"robot/{row}": partial(build_comparison_recipe, row) for row in ROWS},
}
