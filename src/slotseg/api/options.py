"""Resolves the arguments that several public functions share."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from slotseg.core.config import Config, flatten_settings, merge_overrides
from slotseg.core.errors import SlotsegError, format_option
from slotseg.pipeline.options import OPTION_KEYS
from slotseg.pretrained import PRETRAINED_DIRECTORY, list_models
from slotseg.runs.run import Run

PathLike = str | os.PathLike[str]
Channels = int | Sequence[int] | str | None
"""One channel number, several, or a comma-separated list of them."""
Settings = Mapping[str, Any] | None


def resolve_overrides(config: Config, settings: Settings, **options: Any) -> dict[str, Any]:
    """Merges a user's `settings` with the settings that their model options stand for.

    Args:
        config: The config that the result will be applied to.
        settings: Values by dotted key.
        **options: Any of `slots`, `quality`, `conf` and `size`. None means not given.

    Raises:
        SlotsegError: If `config` has no setting for a given option.
    """
    keys = flatten_settings(config.model_dump())
    for name, value in options.items():
        if value is not None and config.resolve_key(OPTION_KEYS[name]) not in keys:
            raise SlotsegError(
                f"{format_option(name)} is for the shipped model and runs adapted from it. Leave "
                "it out."
            )
    return merge_overrides(settings, {OPTION_KEYS[name]: value for name, value in options.items()})


def expand_output_path(path: PathLike) -> Path:
    """Returns `path` with a leading `~` expanded."""
    return Path(path).expanduser()


def resolve_run(run: PathLike) -> Run:
    """Returns the run in the directory `run`, or else the packaged model of that name.

    Raises:
        SlotsegError: If `run` is neither an existing path nor the name of a packaged model.
    """
    if not isinstance(run, str | os.PathLike):
        raise SlotsegError(f"Expected a run directory or a packaged model's name, not {run!r}.")
    local_run = Run(Path(run).expanduser())
    if local_run.is_started:
        return local_run
    names = [card.name for card in list_models()]
    if os.fspath(run) in names:
        return Run(PRETRAINED_DIRECTORY / run)
    if not local_run.directory.exists():
        raise SlotsegError(
            f"{local_run.directory} does not exist. Give a run directory, or a packaged model: "
            f"{', '.join(names)}."
        )
    return local_run
