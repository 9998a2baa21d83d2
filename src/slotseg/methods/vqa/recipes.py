"""ALOE on the slots of each data set's best model with a prior."""

from slotseg.methods.slots.recipes import build_slot_recipe
from slotseg.methods.vqa.config import VqaConfig, VqaModelConfig, VqaTrainingConfig
from slotseg.training.schedule import TrainConfig


def build_super_clevr_vqa_recipe() -> VqaConfig:
    """Returns the full-size recipe for Super-CLEVR."""
    slots = build_slot_recipe("super-clevr", "predictive-prior")
    return VqaConfig(model=VqaModelConfig(slots=slots))


def build_scenes_vqa_recipe() -> VqaConfig:
    """Returns a recipe for generated scenes that is small enough for a CPU."""
    slots = build_slot_recipe("scenes", "neighbour-prior")
    train = TrainConfig(steps=3000, batch_size=128, learning_rate=4e-3, weight_decay=0.1, muon=True)
    return VqaConfig(
        model=VqaModelConfig(slots=slots, width=64, layers=2, dropout=0),
        training=VqaTrainingConfig(train=train),
    )
