"""The commands that train and score runs: finetune, eval and train."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import slotseg
from slotseg.cli.console import print_escaped
from slotseg.cli.options import (
    Conf,
    Device,
    Devices,
    Minutes,
    Moving,
    Out,
    Quality,
    Seed,
    Set,
    Size,
    Slots,
    parse_settings,
)


def run_finetune(
    data: Annotated[
        Path,
        Argument(help="Labelled images, a directory of photos for each class, or a review.json."),
    ],
    out: Out,
    model: Annotated[Path | None, Option(help="The run to start from.")] = None,
    minutes: Minutes = None,
    seed: Seed = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace another run in --out.")] = False,
    settings: Set = None,
    device: Device = "auto",
) -> None:
    """Fine-tune the model on your objects and classes. Rerun to resume."""
    from slotseg.reporting.terminal import format_finetuning_scores

    classes, before, after, scored_on = slotseg.finetune(
        data,
        out,
        model=model,
        minutes=minutes,
        seed=seed,
        overwrite=overwrite,
        settings=parse_settings(settings),
        device=device,
    )
    scores = format_finetuning_scores(before._asdict(), after._asdict(), scored_on)
    print(scores or "There were too few examples to hold any out and score.")
    print_escaped(
        "Classes: " + ", ".join(f"{index} {name}" for index, name in enumerate(classes, 1))
    )
    print_escaped(f"The run is in {out}. Give it to `slotseg segment` as --model.")


def run_eval(
    run: Annotated[
        Path,
        Argument(help="A run or packaged model; or predictions, as label maps or a COCO file."),
    ],
    data: Annotated[Path, Argument(help="A data set as its publisher ships it, or clips.")],
    protocol: Annotated[
        str | None, Option(help="Such as coco. By default, the data's own.")
    ] = None,
    split: Annotated[str | None, Option(help="By default, the validation split.")] = None,
    subset: Annotated[
        str | None, Option(help="A slice of the split's images or clips, such as 1::2.")
    ] = None,
    include_training: Annotated[
        bool, Option("--include-training", help="Also score images that the run was trained on.")
    ] = False,
    max_detections: Annotated[
        int | None, Option(help="For the coco protocol: masks scored per image. By default, 100.")
    ] = None,
    slots: Slots = None,
    quality: Quality = None,
    conf: Conf = None,
    size: Size = None,
    moving: Moving = None,
    samples: Annotated[int | None, Option(help="For a video run: the N of best-of-N.")] = None,
    plot: Annotated[Path | None, Option(help="For a video run: a PNG or SVG to draw.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV, with one value in each row.")] = False,
    settings: Set = None,
    device: Device = "auto",
    devices: Devices = None,
) -> None:
    """Score a run or predictions against ground-truth masks, tracks, answers or future frames."""
    from slotseg.reporting.terminal import format_scores, format_scores_csv

    scores = slotseg.eval(
        run,
        data,
        protocol=protocol,
        split=split,
        subset=subset,
        include_training=include_training,
        max_detections=max_detections,
        slots=slots,
        quality=quality,
        conf=conf,
        size=size,
        moving=moving,
        samples=samples,
        plot=plot,
        settings=parse_settings(settings),
        device=device,
        devices=devices,
    )._asdict()
    if as_json:
        print(json.dumps(scores))
    elif as_csv:
        print(format_scores_csv(scores))
    else:
        print(format_scores(scores))


def run_train(
    recipe: Annotated[
        str,
        Argument(
            help="A name from `slotseg recipes`, a JSON config file, or a run to train further."
        ),
    ],
    data: Annotated[
        Path, Argument(help="A data set as published, or a directory of images or clips.")
    ],
    out: Out,
    steps: Annotated[int | None, Option(help="Training steps of the last stage.")] = None,
    seed: Seed = None,
    slots_from: Annotated[
        Path | None, Option(help="For vqa: a finished run to read slots from.")
    ] = None,
    loggers: Annotated[
        list[str] | None,
        Option(
            "--logger",
            metavar="{tensorboard,csv,wandb}",
            help="Also log there. --set train.validate_every=N adds scores and example images.",
        ),
    ] = None,
    settings: Set = None,
    device: Device = "auto",
    devices: Devices = None,
) -> None:
    """Train a recipe, with the stages that it needs. Rerun to resume."""
    from slotseg.reporting.terminal import format_scores

    scores = slotseg.train(
        recipe,
        data,
        out,
        steps=steps,
        seed=seed,
        slots_from=slots_from,
        loggers=loggers or (),
        settings=parse_settings(settings),
        device=device,
        devices=devices,
    )
    if scores:
        print(format_scores(scores._asdict()))
    print_escaped(f"The run is in {out}")
