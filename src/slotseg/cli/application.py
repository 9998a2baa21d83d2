"""The Typer application: every command, with the example that its help shows."""

from collections.abc import Callable
from typing import Annotated

import typer
from typer import Option

import slotseg
from slotseg.cli import inference, segmentation, training, utilities

app = typer.Typer(
    help=slotseg.__doc__,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"slotseg {slotseg.__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    _: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Declares `--version`, whose callback runs before any command."""


def _register_command(handler: Callable[..., None], example: str) -> None:
    """Adds `handler` as the command that the first word of `example` names."""
    name = example.split()[0]
    app.command(name, epilog=f"\b\nExample:\n  slotseg {example}")(handler)


_register_command(segmentation.run_demo, "demo --out slotseg-demo")
_register_command(segmentation.run_discover, "discover photos --out run")
_register_command(segmentation.run_segment, "segment photos --out masks --yolo")
_register_command(segmentation.run_review, "review masks")
_register_command(training.run_finetune, "finetune labelled --out run")
_register_command(training.run_eval, "eval shipped coco --quality best")
_register_command(training.run_train, "train scenes/predictive-prior scenes --out run")
_register_command(inference.run_compose, "compose run scenes --out mixed --remove 3")
_register_command(inference.run_ask, 'ask vqa-run scene.png "Are there any ducks?"')
_register_command(inference.run_predict, "predict video-run street.mp4 --out future")
_register_command(inference.run_export, "export shipped --out model.onnx")
_register_command(utilities.run_report, "report run other-run --out comparison.html")
_register_command(utilities.run_scenes, "scenes --out scenes --count 100")
_register_command(utilities.run_models, "models")
_register_command(utilities.run_recipes, "recipes adapt")
_register_command(utilities.run_cache, "cache --clear")
