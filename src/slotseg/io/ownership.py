"""The marker file that records which command owns a directory, and which names it writes."""

import json
from pathlib import Path
from typing import NamedTuple

from slotseg.core.errors import SlotsegError
from slotseg.core.files import read_json, write_json

MARKER = ".slotseg"
CHECKSUMS = ".slotseg-checksums.json"
IN_PROGRESS = ".in-progress"


class OutputConflictError(SlotsegError):
    """Writing to the output path would destroy existing files or results."""


class DefaultDirectory(str):
    """An output directory that the user did not choose, which gets a number if it is in use."""


class DirectoryLayout(NamedTuple):
    """The top-level names that a command writes into its output directory.

    Attributes:
        command: The command's name.
        names: The files and directories that are reserved for the command.
        optional_names: Names that belong to the user until the command writes files under them.
        images: Those of `names` that are read as input when the directory itself is the input.
        is_dataset: Whether the output is ground truth, whose `images` are input at any depth.
    """

    command: str
    names: tuple[str, ...] = ()
    optional_names: tuple[str, ...] = ()
    images: tuple[str, ...] = ()
    is_dataset: bool = False

    @property
    def all_names(self) -> tuple[str, ...]:
        """`names` and `optional_names`."""
        return (*self.names, *self.optional_names)


def write_layout(directory: Path, layout: DirectoryLayout) -> None:
    """Marks `directory` as the output of `layout.command`."""
    write_json(directory / MARKER, layout._asdict(), indent=None)


def read_layout(directory: Path) -> DirectoryLayout | None:
    """Returns the layout in the marker of `directory`, or None if it has no marker.

    A marker that holds no layout is taken as the name of the command.
    """
    marker = directory / MARKER
    if not marker.is_file():
        return None
    text = marker.read_text(encoding="utf-8", errors="replace")
    try:
        return DirectoryLayout(**json.loads(text, object_hook=_convert_lists))
    except (ValueError, TypeError):
        return DirectoryLayout(text)


def list_output_names(directory: Path, layout: DirectoryLayout) -> set[str]:
    """Returns the top-level names in `directory` that belong to the command of `layout`."""
    names = set(layout.names)
    if (directory / CHECKSUMS).exists():
        names.update(name.partition("/")[0] for name in read_json(directory / CHECKSUMS))
    return names


def _convert_lists(fields: dict[str, object]) -> dict[str, object]:
    return {
        name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
    }
