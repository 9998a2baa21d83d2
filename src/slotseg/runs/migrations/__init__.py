"""Converts runs and recipe files of format 1 to format 2. No other package knows format 1.

A stored run is converted in memory as its files are read, and on disk only when a command writes
to it. A format-1 run has no file list, so its files are read without checksums.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from slotseg.runs.migrations import instance, slots, video, vqa
from slotseg.runs.migrations.conversion import (
    Migration,
    RecordConversions,
    Settings,
    Tensors,
    keep_unchanged,
    rename_tensors,
)
from slotseg.runs.records import TRAINING_DIRECTORIES, TRAINING_IMAGES, TRAINING_SPLIT_PREFIX

UNVERIFIABLE_PREFIX = "unverifiable:"
"""Marks a data digest that cannot be computed again."""

_CHECKPOINT_WEIGHT_GROUPS = ("model/", "best/")
_LABELLED_STAGES = ("first", "last", "question-only")

# Format 1 identified only the training split: by its first image and by the data set's path.
_TRAINING_DATA_RECORDS: RecordConversions = {
    "first-image": (TRAINING_IMAGES.name, lambda digest: [digest, TRAINING_SPLIT_PREFIX + digest]),
    "data-place": (TRAINING_DIRECTORIES.name, lambda digest: [TRAINING_SPLIT_PREFIX + digest]),
}
_CLASS_MODEL_TENSORS = {
    "vectors": "embeddings",
    "centres": "centroids",
    "reaches": "min_similarities",
    "sharpness": "kernel_scale",
    "same": "duplicate_similarity",
}
_CLASS_MODEL_RECORDS: RecordConversions = {
    "classes": ("classes", lambda tensors: rename_tensors(tensors, _CLASS_MODEL_TENSORS)),
    "kinds": ("clusters", lambda tensors: rename_tensors(tensors, _CLASS_MODEL_TENSORS)),
}
_MIGRATIONS = slots.MIGRATIONS | instance.MIGRATIONS | video.MIGRATIONS | vqa.MIGRATIONS
"""By the format-1 task name or, for a stage without a task, by its directory name."""


class StoredRunMigration:
    """Converts the contents of one run directory. For format 2, it only adds absent settings.

    Attributes:
        is_needed: Whether the directory has format 1.
        settings: The settings in format 2.
    """

    def __init__(self, run_format: int, settings: Settings, directory_name: str) -> None:
        self.is_needed = run_format == 1
        self.settings = settings
        self._old_settings = settings
        self._migration = Migration()
        if self.is_needed:
            kind = str(settings.get("task", directory_name))
            self._migration = _MIGRATIONS.get(kind, self._migration)
            self.settings = self._migration.migrate_settings(_migrate_schedules(settings))
        if self.settings.get("task") == "instance":
            self.settings = instance.complete_instance_settings(self.settings)

    def migrate_weights(self, tensors: Tensors) -> Tensors:
        """Returns the model's `tensors` under their format-2 keys."""
        return self._migration.migrate_tensors(tensors, self._old_settings)

    def migrate_checkpoint(self, tensors: Tensors) -> Tensors:
        """Returns a checkpoint's `tensors` with each copy of the weights converted."""
        migrated = dict(tensors)
        for prefix in _CHECKPOINT_WEIGHT_GROUPS:
            keys = [key for key in tensors if key.startswith(prefix)]
            if keys:
                weights = {key.removeprefix(prefix): migrated.pop(key) for key in keys}
                weights = self.migrate_weights(weights)
                migrated |= {prefix + key: tensor for key, tensor in weights.items()}
        return migrated

    def migrate_data_digest(self, digest: str, directory: Path) -> str:
        """Returns the data `digest` of the run in `directory`, marked if it is unverifiable.

        Format 1 hashed class names with questions, and with the labels of a fine-tuned run.
        """
        if not self.is_needed:
            return digest
        has_labels = (directory / "stages" / "first").is_dir()
        has_questions = self._old_settings.get("task") == "vqa"
        is_their_stage = directory.parent.name == "stages" and directory.name in _LABELLED_STAGES
        is_unverifiable = has_labels or has_questions or is_their_stage
        return UNVERIFIABLE_PREFIX + digest if is_unverifiable else digest

    def get_record_conversions(self, suffix: str) -> RecordConversions:
        """Returns the changed records among the files with `suffix`: ".json" or ".safetensors"."""
        if not self.is_needed:
            return {}
        if suffix == ".json":
            return {**_TRAINING_DATA_RECORDS, **self._migration.records}
        return {**_CLASS_MODEL_RECORDS, **self._migration.tensor_records}

    def locate_record(self, name: str, suffix: str) -> tuple[str, Callable[[Any], Any]]:
        """Returns the stored name of the record `name` with `suffix`, and its conversion."""
        for old_name, (new_name, convert) in self.get_record_conversions(suffix).items():
            if new_name == name:
                return old_name, convert
        return name, keep_unchanged


def migrate_recipe(values: Any) -> Any:
    """Returns the format-2 settings in a recipe file.

    Args:
        values: The parsed JSON of a printed recipe or of a run's `config.json`, in either format.
            Anything else is returned unchanged, for the config's validation to report.
    """
    if not isinstance(values, dict):
        return values
    if isinstance(values.get("settings"), dict):
        settings, is_format_1 = values["settings"], values.get("format") == 1
    else:
        # A printed recipe has no version, but format 1 requires `train` at the top level.
        settings, is_format_1 = values, "train" in values and "training" not in values
    if not is_format_1:
        return settings if settings is values else StoredRunMigration(2, settings, "").settings
    return StoredRunMigration(1, {"task": "slots"} | settings, "").settings


def _migrate_schedules(value: Any) -> Any:
    """Copies nested settings. In format 1, `validate_every` selected the best weights."""
    if isinstance(value, list):
        return [_migrate_schedules(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key.replace("validate_every", "select_best_every"): _migrate_schedules(child)
        for key, child in value.items()
    }
