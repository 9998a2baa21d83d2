"""Propagates the masks of one frame to the next by matching the teacher's patches."""

import torch
from pydantic import Field

from slotseg.core.config import Config
from slotseg.core.types import Masks, TeacherGrid
from slotseg.methods.clip_state import Memory


class TemporalPriorConfig(Config):
    """The matching of patches between consecutive frames."""

    temperature: float = Field(0.05, gt=0)
    """Divides the similarity of two patches."""
    distance_scale: float = Field(0.1, gt=0)
    """Divides the distance between two patches. The image is about 2 wide."""
    min_similarity: float = 0.6
    """Patches that are less similar than this never match."""


def store_frame(memory: Memory, teacher: TeacherGrid, attention: Masks) -> None:
    """Stores one frame's features and attention in `memory`, replacing the previous frame's."""
    for name, values in (teacher._asdict() | {"attention": attention}).items():
        memory[name] = values.cpu().numpy()


def propagate_masks(memory: Memory, teacher: TeacherGrid, config: TemporalPriorConfig) -> Masks:
    """Moves the stored frame's attention to the matching patches of the current frame.

    Args:
        memory: The result of `store_frame`.
        teacher: The current frame's features.
        config: The matching.

    Returns:
        Masks of shape (1, slots, height, width), which are zero where no patch matches.
    """
    device = teacher.features.device
    stored = {name: torch.tensor(values, device=device) for name, values in memory.items()}
    current = TeacherGrid(*(part.flatten(1, 2) for part in teacher))
    previous = TeacherGrid(*(stored[name].flatten(1, 2) for name in TeacherGrid._fields))
    semantic_similarity = current.features @ previous.features.mT
    similarity = (semantic_similarity + current.appearance @ previous.appearance.mT) / 2
    distances = torch.cdist(current.positions, previous.positions)
    logits = similarity / config.temperature - distances / config.distance_scale
    weights = logits.softmax(2) * (similarity > config.min_similarity)
    return (stored["attention"].flatten(2) @ weights.mT).unflatten(2, teacher.features.shape[1:3])
