"""The description of a migration, and the operations on settings and tensors that it uses."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

Settings = dict[str, Any]
Tensors = dict[str, Tensor]
RecordConversions = Mapping[str, tuple[str, Callable[[Any], Any]]]


def keep_unchanged[Value](value: Value, *_: object) -> Value:
    """Returns `value`; the conversion of whatever format 2 stores as format 1 did."""
    return value


@dataclass(frozen=True)
class Migration:
    """How one kind of run or stage is converted. The default changes nothing.

    Attributes:
        migrate_settings: Maps format-1 settings, which it may modify, to format-2 settings.
        migrate_tensors: Maps the model's tensors and the format-1 settings to format-2 tensors.
        records: For each changed JSON record by its old name, the new name and the conversion.
        tensor_records: The same for records that hold tensors.
    """

    migrate_settings: Callable[[Settings], Settings] = keep_unchanged
    migrate_tensors: Callable[[Tensors, Settings], Tensors] = keep_unchanged
    records: RecordConversions = field(default_factory=dict)
    tensor_records: RecordConversions = field(default_factory=dict)


def add_defaults(settings: Settings, defaults: Mapping[str, Any]) -> Settings:
    """Returns a copy of `settings` with the values that format 1 implied for absent keys.

    Args:
        settings: Nested settings.
        defaults: Values by dotted key, applied in order. A key whose parent is absent or null is
            skipped, so a parent that must exist is listed first, with the value `{}`.
    """
    settings = copy.deepcopy(settings)
    for key, default in defaults.items():
        *parent_names, name = key.split(".")
        parent: Any = settings
        for parent_name in parent_names:
            parent = parent.get(parent_name) if isinstance(parent, dict) else None
        if isinstance(parent, dict):
            parent.setdefault(name, copy.deepcopy(default))
    return settings


def move_keys(settings: Settings, moves: Mapping[str, str | None]) -> Settings:
    """Returns a copy of `settings` with keys moved, all at once.

    Args:
        settings: Nested settings.
        moves: The new dotted key for each old one, or None to drop it. A key moves with its whole
            subtree, except for the parts that a longer key moves. Absent keys are skipped.
    """
    remaining = copy.deepcopy(settings)
    moved_values: list[tuple[list[str], Any]] = []
    for old_key in sorted(moves, key=len, reverse=True):
        *parent_names, name = old_key.split(".")
        parent: Any = remaining
        for parent_name in parent_names:
            parent = parent.get(parent_name) if isinstance(parent, dict) else None
        if isinstance(parent, dict) and name in parent:
            value = parent.pop(name)
            if (new_key := moves[old_key]) is not None:
                moved_values.append((new_key.split("."), value))
    for path, value in sorted(moved_values, key=lambda item: len(item[0])):
        merge_value(remaining, path, value)
    return remaining


def rename_tensors(tensors: Tensors, renames: Mapping[str, str | None]) -> Tensors:
    """Returns `tensors` with key prefixes replaced.

    Args:
        tensors: A state dict.
        renames: The new dotted prefix for each old one, or None to drop those tensors. A prefix
            matches whole components, and the longest match applies.
    """
    prefixes = sorted(renames, key=len, reverse=True)
    renamed = {}
    for key, tensor in tensors.items():
        prefix = next((prefix for prefix in prefixes if f"{key}.".startswith(f"{prefix}.")), None)
        if prefix is None:
            renamed[key] = tensor
        elif (new_prefix := renames[prefix]) is not None:
            renamed[new_prefix + key.removeprefix(prefix)] = tensor
    return renamed


def merge_value(settings: Settings, path: list[str], value: Any) -> None:
    """Sets the key at `path` of `settings` to `value`, merging nested settings, in place."""
    for name in path[:-1]:
        settings = settings.setdefault(name, {})
    if isinstance(value, dict) and isinstance(settings.get(path[-1]), dict):
        for name, child in value.items():
            merge_value(settings[path[-1]], [name], child)
    else:
        settings[path[-1]] = value
