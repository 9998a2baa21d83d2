"""The arguments and options that several commands share."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from slotseg.core.errors import SlotsegError

Input = Annotated[Path, Argument(help="A directory of images or videos, or one such file.")]
Inputs = Annotated[
    list[Path], Argument(metavar="PATHS...", help="Images, videos, or directories of them.")
]
Out = Annotated[Path, Option(help="The output directory.")]
Slots = Annotated[int | None, Option(help="Fixes the number of segments, background included.")]
Quality = Annotated[str | None, Option(help="fast or best. By default, the model's own.")]
Conf = Annotated[float | None, Option(help="The confidence threshold, from 0 to 1.")]
Size = Annotated[
    float | None,
    Option(metavar="PIXELS", help="Find only objects of about this diameter, even inside others."),
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace the results of other inputs or settings in --out.")
]
Kinds = Annotated[int | None, Option(help="The cluster count. By default it is estimated.")]
Channels = Annotated[
    str | None,
    Option(metavar="1,2", help="The channels that the model sees, from 1. By default, all."),
]
PixelSize = Annotated[
    float | None,
    Option(metavar="MICROMETRES", help="The size of a pixel. By default, read from each file."),
]
Yolo = Annotated[bool, Option("--yolo", help="Also write a YOLO segmentation data set.")]
Polygons = Annotated[
    bool, Option("--polygons", help="Write COCO masks as polygons, which Label Studio needs.")
]
Minutes = Annotated[float | None, Option(help="The training time budget.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or mps.")]
Devices = Annotated[
    int | None,
    Option(
        envvar="LOCAL_WORLD_SIZE", show_envvar=False, help="The number of GPUs or CPU processes."
    ),
]
Seed = Annotated[int | None, Option(help="The random seed.")]
Track = Annotated[
    bool | None,
    Option(
        "--track/--no-track",
        help="Videos are tracked by default. --track also reads numbered images as clips.",
    ),
]
Moving = Annotated[
    bool | None,
    Option(
        "--moving/--no-moving",
        help="In a video, keep only the objects that move at some time. By default, as the run.",
    ),
]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Overrides a setting that `slotseg recipes` prints."),
]


def parse_settings(assignments: list[str] | None) -> dict[str, Any]:
    """Parses `--set` arguments. A value is JSON if it parses as such, and a string otherwise.

    Args:
        assignments: Strings of the form KEY=VALUE.

    Returns:
        The values by dotted key.

    Raises:
        SlotsegError: An assignment has no "=".
    """
    settings = {}
    for assignment in assignments or []:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise SlotsegError(f"--set {assignment} has no value. Write --set {key}=VALUE.")
        try:
            settings[key] = json.loads(text)
        except (ValueError, RecursionError):
            settings[key] = text
    return settings
