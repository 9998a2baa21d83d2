"""The base class of every config: validation, typed copies and dotted overrides."""

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from slotseg.core.errors import SlotsegError

SECTIONS = ("model", "inference", "training")
"""The sections of a method's config, which is any config with a `task` field."""


def _resolve_path(path: Path) -> Path:
    try:
        return path.expanduser().resolve()
    except RuntimeError as error:
        raise ValueError(f"its home directory cannot be expanded ({error})") from None


WeightsPath = Annotated[Path, AfterValidator(_resolve_path)]
"""The type of every field that names a local weights file: `~` is expanded, and it is absolute."""


class Config(BaseModel):
    """An immutable, validated group of settings. Attribute docstrings describe its fields."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    execution_fields: ClassVar[frozenset[str]] = frozenset()
    """Fields that choose how a run is executed or monitored, and not what it trains."""

    @classmethod
    def parse(cls, values: Any) -> Self:
        """Validates nested `values`, such as parsed JSON.

        Raises:
            SlotsegError: A key is unknown or missing, or a value is invalid.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise SlotsegError(_describe_validation_error(error, values)) from None

    def replace(self, **fields: Any) -> Self:
        """Returns a validated copy in which the given direct fields have new values.

        Raises:
            SlotsegError: A field is unknown, or a value is invalid.
        """
        return self.parse(dict(self) | fields)

    def apply_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Returns a validated copy with dotted keys set, for recipes and user input.

        Args:
            overrides: New values by dotted key. A key may omit its section, so `train.steps`
                means `training.train.steps`. Setting a component's `kind` to that of another
                config class selects that class, with its defaults.

        Raises:
            SlotsegError: A key is unknown, or a value is invalid.
        """
        values = self.model_dump()
        # Kinds go first, so that the other keys apply to the new component in any order.
        for key in sorted(overrides, key=lambda key: not key.endswith(".kind")):
            *parent_names, field_name = _resolve_key(values, key.split("."))[0]
            parent_values: dict[str, Any] = values
            parent_config: Any = self
            for name in parent_names:
                if not isinstance(parent_values.get(name), dict):
                    raise SlotsegError(_describe_unknown_key(key, self.model_dump()))
                # A copy, since this dictionary may be the caller's own override value.
                parent_values[name] = dict(parent_values[name])
                parent_values = parent_values[name]
                parent_config = getattr(parent_config, name, None)
            is_component_kind = field_name == "kind" and parent_names
            if is_component_kind and not _is_kind_supported(parent_config, overrides[key]):
                parent_values.clear()
            parent_values[field_name] = overrides[key]
        return self.parse(values)

    def resolve_key(self, key: str) -> str:
        """Returns the dotted `key` with its omitted sections. An unknown key is unchanged."""
        return ".".join(_resolve_key(self.model_dump(), key.split("."))[0])

    def get_identity(self) -> dict[str, Any]:
        """Returns the settings that decide the trained weights, as JSON values by dotted key.

        These are all but the top-level `inference` section and the `execution_fields`.
        """
        excluded = _collect_execution_fields(self) | {"inference": True}
        return flatten_settings(self.model_dump(mode="json", exclude=excluded))


def merge_overrides(
    overrides: Mapping[str, Any] | None, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns `overrides` updated with those `arguments` that are not None."""
    given_arguments = {key: value for key, value in arguments.items() if value is not None}
    return dict(overrides or {}) | given_arguments


def flatten_settings(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of nested `values` by dotted key, with `prefix` before each key."""
    leaves: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            leaves |= flatten_settings(value, f"{prefix}{key}.")
        else:
            leaves[f"{prefix}{key}"] = value
    return leaves


def _resolve_key(values: Any, names: Sequence[str]) -> tuple[list[str], int]:
    """Returns the path that matches most of `names` in `values`, and how many it matches."""
    if not names or not isinstance(values, Mapping):
        return list(names), 0
    best_path, best_count = list(names), 0
    if names[0] in values:
        path, count = _resolve_key(values[names[0]], names[1:])
        best_path, best_count = [names[0], *path], count + 1
    if best_count == len(names) or "task" not in values:
        return best_path, best_count
    for section in SECTIONS:
        path, count = _resolve_key(values.get(section), names)
        if count >= max(best_count, 1):
            best_path, best_count = [section, *path], count
    return best_path, best_count


def _is_kind_supported(config: Any, kind: object) -> bool:
    field = type(config).model_fields.get("kind") if isinstance(config, Config) else None
    return field is not None and kind in get_args(field.annotation)


def _collect_execution_fields(config: Config) -> dict[str, Any]:
    """Returns the `execution_fields` of all nested configs, in pydantic's `exclude` format."""
    nested = {
        name: _collect_execution_fields(value)
        for name, value in config
        if isinstance(value, Config)
    }
    return nested | dict.fromkeys(config.execution_fields, True)


def _describe_validation_error(error: ValidationError, values: Any) -> str:
    problem = error.errors()[0]
    path = []
    value = values
    for name in problem["loc"]:
        # The location also holds union tags, which are not part of a key.
        if isinstance(value, Mapping) and (name in value or problem["type"] == "missing"):
            path.append(str(name))
            value = value.get(name, value)
    key = ".".join(path)
    if problem["type"] == "extra_forbidden":
        return _describe_unknown_key(key, values)
    reason = problem["msg"].removeprefix("Value error, ")
    if not key:
        return f"Invalid settings: {reason}."
    key = _shorten_key(key, values)
    if isinstance(value, Mapping | Config):
        return f"Invalid settings under {key!r}: {reason}."
    return f"The setting {key!r} cannot be {value!r}: {reason[0].lower()}{reason[1:]}."


def _shorten_key(key: str, values: Any) -> str:
    """Omits the leading section, as users do, if the rest of `key` is unambiguous."""
    names = key.split(".")
    is_redundant = names[0] in SECTIONS and _resolve_key(values, names[1:])[0] == names
    return ".".join(names[1:]) if is_redundant else key


def _describe_unknown_key(key: str, values: Mapping[str, Any]) -> str:
    key = _shorten_key(key, values)
    all_keys = (_shorten_key(name, values) for name in flatten_settings(values))
    known_keys = [name for name in all_keys if name != key]
    matches = [name for name in known_keys if name.endswith(f".{key}")]
    matches = matches or difflib.get_close_matches(key, known_keys, n=1)
    hint = f"Did you mean {matches[0]!r}? " if matches else ""
    return f"Unknown setting {key!r}. {hint}`slotseg recipes NAME` prints a recipe's settings."
