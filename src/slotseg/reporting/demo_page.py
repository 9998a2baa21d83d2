"""The page of `slotseg demo`."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from slotseg.core.types import Pixels
from slotseg.reporting.rendering import write_page
from slotseg.reporting.tables import Table

SIGNATURE = b"<h1>slotseg demo</h1>"
"""Identifies a file of `write_demo_page`."""
_FRAME_DURATION_MILLISECONDS = 150
_WEBP_QUALITY = 90


class Panel(NamedTuple):
    """An image, or an animation if it has several frames."""

    caption: str
    frames: Sequence[Pixels]


class Section(NamedTuple):
    """The results of one command.

    Attributes:
        title: The heading, by which the template also selects an example command.
        description: What the panels show.
        panels: The results.
        table: Measurements, if there are any.
    """

    title: str
    description: str
    panels: list[Panel]
    table: Table | None = None


def write_demo_page(path: Path, sections: list[Section]) -> None:
    """Writes `sections` to `path` as one self-contained page."""
    write_page(path, "demo.html", sections=sections, encode_frames=_encode_frames)


def _encode_frames(frames: Sequence[Pixels]) -> bytes:
    first, *others = map(Image.fromarray, frames)
    buffer = io.BytesIO()
    first.save(
        buffer,
        "WEBP",
        save_all=True,
        append_images=others,
        duration=_FRAME_DURATION_MILLISECONDS,
        quality=_WEBP_QUALITY,
    )
    return buffer.getvalue()
