"""Converts the task "vqa", and the stage "question-only"."""

from slotseg.runs.migrations.conversion import (
    Migration,
    Settings,
    Tensors,
    move_keys,
    rename_tensors,
)
from slotseg.runs.migrations.slots import migrate_slots_settings


def migrate_vqa_settings(settings: Settings) -> Settings:
    """Converts the settings of a question-answering run."""
    settings = settings | {"slots": migrate_slots_settings(settings["slots"])}
    moves = {"slots": "model.slots", "seed": "training.seed", "train": "training.train"}
    return move_keys(settings, moves)


def _migrate_aloe_tensors(tensors: Tensors, _: Settings) -> Tensors:
    renames = {
        "summary": "class_token",
        "words": "word_embedding",
        "word_places": "position_embedding",
        "from_slot": "slot_projection",
        "to_answer": "classifier",
    }
    return rename_tensors(tensors, renames)


MIGRATIONS = {
    "vqa": Migration(migrate_vqa_settings, _migrate_aloe_tensors),
    "question-only": Migration(migrate_tensors=_migrate_aloe_tensors),
}
