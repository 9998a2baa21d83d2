"""The commands that load no model: report, scenes, models, recipes and cache."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import slotseg
from slotseg.cli.console import print_escaped
from slotseg.cli.options import Device, Out, Set, parse_settings
from slotseg.core.errors import SlotsegError


def run_report(
    runs: Annotated[list[Path], Argument(help="Runs of `slotseg train`.")],
    out: Annotated[Path, Option(help="The page to write, or a .csv file.")] = Path(
        "comparison.html"
    ),
) -> None:
    """Compare runs on one page."""
    print_escaped(f"Open {slotseg.report(*runs, out=out)}")


def run_scenes(
    out: Out,
    count: Annotated[int, Option(help="The number of scenes.")] = 200,
    size: Annotated[int, Option(help="Their width and height in pixels.")] = 256,
    seed: Annotated[int, Option(help="The random seed.")] = 0,
    frames: Annotated[int | None, Option(help="Makes each scene a clip of this length.")] = None,
    style: Annotated[
        str, Option(help="shaded, flat (tetrominoes), or turns (clips of a ball that turns).")
    ] = "shaded",
) -> None:
    """Generate scenes with exact masks, attributes and questions."""
    directory = slotseg.scenes(out, count=count, size=size, seed=seed, frames=frames, style=style)
    print_escaped(f"Wrote {count} {'clips' if frames else 'scenes'} to {directory}")


def run_models() -> None:
    """List the packaged models. Every command takes their names where it takes a run."""
    for card in slotseg.list_models():
        print(f"{card.name}: {card.description}")
        print(f"  Task:           {card.task}")
        print(f"  Training data:  {card.training_data}")
        print(f"  Score:          {card.score}")


def run_recipes(
    name: Annotated[str | None, Argument(help="The recipe to print, as a config file.")] = None,
    describe: Annotated[
        bool, Option("--describe", help="Print each setting of NAME with its description.")
    ] = False,
    cost: Annotated[
        bool, Option("--cost", help="Measure the operations, memory, downloads and time of NAME.")
    ] = False,
    settings: Set = None,
    device: Device = "auto",
) -> None:
    """List the recipes, or print the settings or the cost of one."""
    from slotseg.api.cost import estimate_cost
    from slotseg.api.methods import RECIPES, load_recipe
    from slotseg.api.reference import describe_recipe, list_settings
    from slotseg.core.hardware import select_hardware

    if name is None and (describe or cost or settings):
        raise SlotsegError(
            "--describe, --cost and --set need a recipe name, as in `slotseg recipes adapt`."
        )
    if name is None:
        width = max(map(len, RECIPES))
        for recipe_name in RECIPES:
            print(f"{recipe_name:{width}}  {describe_recipe(recipe_name)}")
        return
    config = load_recipe(name).apply_overrides(parse_settings(settings))
    if cost:
        print(estimate_cost(config, select_hardware(device)).format_table())
    elif describe:
        for setting in list_settings(config):
            print_escaped(f"{setting.key} = {setting.value}")
            print(f"    {setting.description}")
    else:
        print(config.model_dump_json(indent=2))


def run_cache(clear: Annotated[bool, Option("--clear", help="Delete it.")] = False) -> None:
    """Show the size of the feature cache, or clear it."""
    from slotseg.io.cache import clear_cache, get_cache_directory, get_cache_size

    if clear:
        clear_cache()
    print_escaped(f"{get_cache_size() / 1e6:.0f} MB in {get_cache_directory()}")
