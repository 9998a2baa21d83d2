"""The commands that segment images and video: demo, discover, segment and review."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import slotseg
from slotseg.cli.console import print_escaped
from slotseg.cli.options import (
    Channels,
    Conf,
    Device,
    Devices,
    Inputs,
    Kinds,
    Minutes,
    Moving,
    Out,
    Overwrite,
    PixelSize,
    Polygons,
    Quality,
    Seed,
    Set,
    Size,
    Slots,
    Track,
    Yolo,
    parse_settings,
)
from slotseg.core.errors import SlotsegError
from slotseg.exporters.layout import MASKS, OVERLAYS, REPORT, TRACK_TABLE
from slotseg.io.ownership import DefaultDirectory

_DEFAULT_OUTPUT = DefaultDirectory("slotseg-masks")


def run_demo(out: Out = Path("slotseg-demo"), device: Device = "auto") -> None:
    """Show every packaged model on sample images and clips, on one page."""
    print_escaped(f"Open {slotseg.demo(out, device=device)}")


def run_discover(
    images: Inputs,
    out: Out,
    slots: Slots = None,
    minutes: Minutes = None,
    seed: Seed = None,
    recipe: Annotated[str, Option(help="quick trains on these images alone.")] = "adapt",
    quality: Quality = None,
    conf: Conf = None,
    size: Size = None,
    kinds: Kinds = None,
    channels: Channels = None,
    pixel_size: PixelSize = None,
    yolo: Yolo = False,
    polygons: Polygons = False,
    track: Track = None,
    moving: Moving = None,
    overwrite: Overwrite = False,
    settings: Set = None,
    device: Device = "auto",
    devices: Devices = None,
) -> None:
    """Fit a run to unlabelled images or video, then segment them."""
    results = slotseg.discover(
        images,
        out,
        slots=slots,
        minutes=minutes,
        seed=seed,
        recipe=recipe,
        quality=quality,
        conf=conf,
        size=size,
        kinds=kinds,
        channels=channels,
        pixel_size=pixel_size,
        yolo=yolo,
        polygons=polygons,
        track=track,
        moving=moving,
        overwrite=overwrite,
        settings=parse_settings(settings),
        device=device,
        devices=devices,
    )
    _print_summary(results)


def run_segment(
    images: Inputs,
    model: Annotated[
        Path | None, Option(help="A trained run, such as the --out of `discover`.")
    ] = None,
    out: Annotated[
        Path | None,
        Option(
            help=f"The output directory. By default {_DEFAULT_OUTPUT}, numbered if that is in use."
        ),
    ] = None,
    slots: Slots = None,
    quality: Quality = None,
    conf: Conf = None,
    size: Size = None,
    examples: Annotated[
        list[str] | None,
        Option(
            "--example",
            metavar="FILE:LEFT,TOP,WIDTH,HEIGHT",
            help="Find only objects like the one in this box. It can be repeated.",
        ),
    ] = None,
    kinds: Kinds = None,
    channels: Channels = None,
    pixel_size: PixelSize = None,
    yolo: Yolo = False,
    polygons: Polygons = False,
    track: Track = None,
    moving: Moving = None,
    overwrite: Overwrite = False,
    settings: Set = None,
    device: Device = "auto",
    devices: Devices = None,
) -> None:
    """Find the objects in images or video, with the shipped model or a trained run."""
    results = slotseg.segment(
        images,
        out or _DEFAULT_OUTPUT,
        model=model,
        slots=slots,
        quality=quality,
        conf=conf,
        size=size,
        examples=[_parse_example(text) for text in examples or ()],
        kinds=kinds,
        channels=channels,
        pixel_size=pixel_size,
        yolo=yolo,
        polygons=polygons,
        track=track,
        moving=moving,
        overwrite=overwrite,
        settings=parse_settings(settings),
        device=device,
        devices=devices,
    )
    _print_summary(results)


def run_review(
    results: Annotated[
        Path, Argument(metavar="DIR", help="The output directory of segment or discover.")
    ],
    port: Annotated[int, Option(help="The port on 127.0.0.1. 0 selects a free one.")] = 8765,
    minutes: Minutes = None,
    device: Device = "auto",
) -> None:
    """Correct masks and classes in the browser, and retrain."""
    slotseg.review(results, port=port, minutes=minutes, device=device)


def _parse_example(text: str) -> tuple[Path, list[float]]:
    file_name, _, coordinates = text.rpartition(":")
    try:
        box = [float(value) for value in coordinates.split(",")]
    except ValueError:
        box = []
    if not file_name or len(box) != 4:
        raise SlotsegError(f"--example {text} must have the form FILE:LEFT,TOP,WIDTH,HEIGHT.")
    return Path(file_name), box


def _print_summary(results: "slotseg.Results") -> None:
    from slotseg.reporting.terminal import format_scores

    if (out := results.folder) is None:
        return
    if results.has_training_scores:
        print("On the training images, whose labels were not used:")
    if results.scores:
        print(format_scores(results.scores._asdict()))
    if results.clips:
        print_escaped(
            f"Videos of the tracked objects are in {out / OVERLAYS}; see also {TRACK_TABLE}"
        )
    sentences = [f"Segmented {results.format_counts()}."]
    if results.has_scene_images:
        sentences.append("The run holds images of the camera's scene, so share it with care.")
    sentences.append(f"Masks are in {out / MASKS}; open {out / REPORT}")
    print_escaped(" ".join(sentences))
