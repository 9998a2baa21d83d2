"""Trains any recipe, with the stages that it needs."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from slotseg.api.methods import METHODS, RECIPES, get_method_class, load_recipe
from slotseg.api.monitoring import TrainingMonitor
from slotseg.api.options import PathLike, Settings, expand_output_path, resolve_run
from slotseg.core.config import merge_overrides
from slotseg.core.distributed import launch_processes, processes
from slotseg.core.errors import SlotsegError, format_option
from slotseg.core.progress import log_message
from slotseg.io.entries import Inputs, list_entries
from slotseg.io.listing import require_path
from slotseg.io.output_guard import lock_directory
from slotseg.io.ownership import DirectoryLayout
from slotseg.io.sources import log_unreadable
from slotseg.methods.base import Method, Scores
from slotseg.methods.model_digest import compute_model_digest
from slotseg.pretrained import list_models
from slotseg.runs.records import EVALUATION, EVALUATION_DATA, EvaluationData, Record
from slotseg.runs.run import Run, RunMismatchError
from slotseg.runs.storage import RUN_FILES
from slotseg.training.loggers import ExperimentLogger, create_logger, require_logger

INITIAL_MODEL = Record[str | None]("initial-model", str | None)
"""The model digest of the run whose weights this one started from."""


def train(
    recipe: PathLike,
    data: Inputs,
    out: PathLike,
    *,
    steps: int | None = None,
    seed: int | None = None,
    slots_from: PathLike | None = None,
    loggers: Any = (),
    settings: Settings = None,
    device: str = "auto",
    devices: int | None = None,
) -> Scores | None:
    """Trains a recipe on `data`, with the stages that it needs. The same call again resumes.

    Args:
        recipe: The name of a recipe, or a JSON config file. A finished run or packaged model is
            trained further: `out` starts from its settings and weights.
        data: A data set, whose training split is used; a torch `Dataset`; or anything that
            `segment` takes.
        out: The run directory to write.
        steps: The step count of the last stage.
        seed: Decides every random choice.
        slots_from: For a question-answering recipe, a finished run to read slots from.
        loggers: "tensorboard", "csv", "wandb" or a Lightning Fabric logger, or a list of them.
            With the setting `train.validate_every`, they also get scores and example images.
        settings: Config overrides by dotted key.
        device: "auto", "cpu", "cuda" or "mps".
        devices: The number of GPUs or CPU processes.

    Returns:
        The scores on the validation split, or None if `data` has none.

    Raises:
        SlotsegError: An argument is invalid, the loss diverges, or `out` holds another run.
    """
    config, initial_run = _resolve_recipe(os.fspath(recipe))
    method_class = METHODS[config.task]
    slots_run = resolve_run(slots_from) if slots_from else None
    overrides = merge_overrides(settings, {"train.steps": steps, "seed": seed})
    if slots_run:
        overrides |= method_class.inherit_settings(slots_run)
    config = config.apply_overrides(overrides)
    data = _resolve_data(data)
    if isinstance(loggers, str) or not isinstance(loggers, Sequence):
        loggers = [loggers]
    for logger in loggers:
        require_logger(logger)
    directory = expand_output_path(out)
    with (
        launch_processes(device, devices) as hardware,
        lock_directory(directory, DirectoryLayout("train", RUN_FILES)),
    ):
        with _open_loggers(loggers, directory, config) as open_loggers:
            monitor = TrainingMonitor(config, data, hardware, open_loggers)
            run = Run(directory, monitor, initial_run=initial_run)
            _bind_initial_run(run)
            method = method_class(run, config, hardware)
            compute_scores = method.train(data, slots_run)
        return _score_run(method, data, compute_scores) if compute_scores else None


def _resolve_recipe(name: str) -> tuple[Any, Run | None]:
    """Returns the config that `name` stands for, and the run to start from if it names one."""
    is_run = Path(name).expanduser().is_dir() or name in (card.name for card in list_models())
    if name in RECIPES or not is_run:
        return load_recipe(name), None
    run = resolve_run(name)
    config = run.read_config(get_method_class(run.read_settings()).config_type)
    run.require_finished()
    return config, run


def _resolve_data(data: Inputs) -> Inputs:
    """Returns a single path as a `Path`, and an iterator as a list, since it is read twice."""
    first = data[0] if isinstance(data, list) and len(data) == 1 else data
    if isinstance(first, str | os.PathLike):
        return require_path(first)
    return list_entries(data, log_unreadable, {}) if isinstance(data, Iterator) else data


def _bind_initial_run(run: Run) -> None:
    """Records the weights that a new run starts from, and checks them when it resumes."""
    initial_run = run.initial_run
    digest = compute_model_digest(initial_run) if initial_run else None
    if initial_run and initial_run.directory.resolve() == run.directory.resolve():
        raise SlotsegError(
            f"{run.directory} is the run to start from. Choose another {format_option('out')}."
        )
    if run.read_record(INITIAL_MODEL) == digest:
        return
    if run.is_started or run.list_stages():
        raise RunMismatchError(
            f"{run.directory} holds a run that started from other weights. Choose another "
            f"{format_option('out')}, or repeat that run's command."
        )
    run.save_record(INITIAL_MODEL, digest)


@contextmanager
def _open_loggers(
    loggers: Sequence[Any], directory: Path, config: Any
) -> Iterator[list[ExperimentLogger]]:
    open_loggers: list[ExperimentLogger] = []

    def create_loggers() -> None:
        for logger in loggers:
            open_loggers.append(create_logger(logger, directory, config.model_dump(mode="json")))

    is_successful = False
    try:
        processes.run_on_main(create_loggers)
        yield open_loggers
        is_successful = True
    finally:
        for open_logger in open_loggers:
            open_logger.finalize(is_successful)


def _score_run(method: Method[Any], data: Any, compute_scores: Callable[[], Scores]) -> Scores:
    """Returns the stored scores if they are current, and otherwise computes and stores them."""
    run, inference = method.run, method.config.inference.model_dump(mode="json")
    try:
        digest = method.compute_validation_digest(data)
        scored_data, stored_scores = run.read_record(EVALUATION_DATA), run.read_record(EVALUATION)
        is_current = scored_data and (scored_data.digest, scored_data.inference) == (
            digest,
            inference,
        )
        if is_current and stored_scores:
            return method.scores_type(**stored_scores)
        scores = compute_scores()
    except SlotsegError as error:
        log_message(f"The run is trained, but could not be scored. {error}")
        return None
    run.save_record(EVALUATION, scores._asdict())
    path = os.fspath(data.resolve()) if isinstance(data, Path) else None
    run.save_record(EVALUATION_DATA, EvaluationData(path=path, digest=digest, inference=inference))
    return scores
