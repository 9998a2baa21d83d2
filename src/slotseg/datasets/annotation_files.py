"""Reads annotation files, and reports where they violate their schema."""

import reprlib
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from slotseg.core.errors import SlotsegError


def read_text(path: Path) -> str:
    """Returns the content of a UTF-8 file, without a byte order mark.

    Raises:
        SlotsegError: If the file has another encoding.
    """
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError:
        raise SlotsegError(f"{path} is not UTF-8. Save it with that encoding.") from None


def validate_content[Content](
    schema: type[Content], content: Any, path: Path, format_name: str
) -> Content:
    """Validates the parsed `content` of the annotation file `path` against `schema`.

    Raises:
        SlotsegError: With the location of the first invalid value, and the id of its entry.
    """
    try:
        return TypeAdapter(schema).validate_python(content)
    except ValidationError as error:
        detail = error.errors(include_url=False)[0]
        cause = detail["msg"].removeprefix("Value error, ")
        if isinstance(detail["input"], str | int | float):
            cause += f", got {reprlib.repr(detail['input'])}"
        location = _describe_location(content, detail["loc"])
        raise SlotsegError(
            f"{path} is not in the {format_name} format: {location}{cause}. Correct it, or export "
            "it again."
        ) from None


def _describe_location(content: Any, keys: tuple[int | str, ...]) -> str:
    """Returns text such as "annotations[3].bbox (id 4, image_id 1): "."""
    location, ids = "", ""
    for key in keys:
        if isinstance(content, list) and isinstance(key, int) and key < len(content):
            location += f"[{key}]"
            content = content[key]
            if isinstance(content, dict):
                names = [name for name in ("id", "image_id") if name in content]
                ids = ", ".join(f"{name} {reprlib.repr(content[name])}" for name in names)
        elif isinstance(content, dict):
            location += f".{key}"
            content = content.get(key)
    if ids:
        location += f" ({ids})"
    return f"{location.lstrip('.')}: " if location else ""
