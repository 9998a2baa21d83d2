"""The commands that apply a trained run to other tasks: compose, ask, predict and export."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import slotseg
from slotseg.cli.console import print_escaped
from slotseg.cli.options import (
    Conf,
    Device,
    Input,
    Out,
    Overwrite,
    Quality,
    Set,
    Slots,
    parse_settings,
)


def run_compose(
    run: Annotated[Path, Argument(help="A run whose decoder generates images.")],
    data: Input,
    out: Out,
    count: Annotated[int, Option(help="The number of images to read and to generate.")] = 12,
    seed: Annotated[int, Option(help="The random seed.")] = 0,
    remove: Annotated[int | None, Option(help="Decode each image without this segment.")] = None,
    swap: Annotated[
        tuple[int, int] | None, Option(help="Replace one segment with one of the next image.")
    ] = None,
    device: Device = "auto",
) -> None:
    """Generate new scenes from the slots of several images."""
    slotseg.compose(run, data, out, count=count, seed=seed, remove=remove, swap=swap, device=device)
    print_escaped(f"The new images are in {out / 'images'}; open {out / 'sheet.png'}")


def run_ask(
    run: Annotated[Path, Argument(help="A question-answering run, or slots-scenes.")],
    image: Path,
    question: str,
    device: Device = "auto",
) -> None:
    """Answer a question about an image."""
    print_escaped(slotseg.ask(run, image, question, device=device))


def run_predict(
    run: Annotated[Path, Argument(help="A video run, or video-scenes.")],
    clip: Annotated[Path, Argument(help="A video, or a directory of numbered frames.")],
    out: Out,
    frames: Annotated[int | None, Option(help="By default, the run's training horizon.")] = None,
    samples: Annotated[int, Option(help="Sample count for a stochastic model.")] = 1,
    seed: Annotated[int, Option(help="The sampling seed.")] = 0,
    overwrite: Overwrite = False,
    settings: Set = None,
    device: Device = "auto",
) -> None:
    """Predict the frames after a clip's last."""
    slotseg.predict(
        run,
        clip,
        out,
        frames=frames,
        samples=samples,
        seed=seed,
        overwrite=overwrite,
        settings=parse_settings(settings),
        device=device,
    )
    print_escaped(f"The frames are in {out / 'frames'}; open {out / 'animation.gif'}")


def run_export(
    run: Annotated[Path, Argument(help="A run, or the name of a packaged model.")],
    out: Annotated[Path, Option(help="The ONNX file to write.")],
    slots: Slots = None,
    quality: Quality = None,
    conf: Conf = None,
    settings: Set = None,
) -> None:
    """Write a model as one ONNX file."""
    path = slotseg.export(
        run, out, slots=slots, quality=quality, conf=conf, settings=parse_settings(settings)
    )
    print_escaped(f"Wrote {path}, which agrees with PyTorch")
