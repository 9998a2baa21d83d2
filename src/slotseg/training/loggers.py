"""Experiment loggers: TensorBoard, CSV, Weights & Biases, or any logger of Lightning Fabric."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from slotseg.core.errors import SlotsegError, format_option
from slotseg.core.extras import import_extra

LOGS_NAME = "logs"
"""The directory in a run that holds the files of the loggers that are selected by name."""

_REQUIRED_MODULES = {"tensorboard": "tensorboard", "csv": None, "wandb": "wandb"}


class FabricLogger:
    """Writes to a Lightning Fabric `logger`, and flushes it so that a dashboard stays current."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Writes the scalars `metrics` at `step`."""
        self._logger.log_metrics(metrics, step)
        self._logger.save()

    def log_image(self, name: str, image: Image.Image, step: int) -> None:
        """Writes the RGB `image` under `name` at `step`, if the logger is TensorBoard's."""
        from lightning_fabric.loggers import TensorBoardLogger

        if isinstance(self._logger, TensorBoardLogger):
            self._logger.experiment.add_image(name, np.asarray(image), step, dataformats="HWC")
            self._logger.save()

    def finalize(self, is_successful: bool) -> None:
        """Closes the logger, and tells it whether the training `is_successful`."""
        self._logger.finalize("success" if is_successful else "failed")


class WandbLogger:
    """Writes to Weights & Biases, which reads its `WANDB_*` environment variables itself.

    Args:
        run_directory: Names the W&B run, and holds its local files.
        settings: The nested settings to show with it.
    """

    def __init__(self, run_directory: Path, settings: dict[str, Any]) -> None:
        self._wandb = import_extra("wandb", "wandb")
        log_directory = run_directory / LOGS_NAME
        log_directory.mkdir(parents=True, exist_ok=True)
        try:
            self._run = self._wandb.init(
                name=run_directory.resolve().name, dir=log_directory, config=settings
            )
        except self._wandb.Error as error:
            raise SlotsegError(f"W&B could not start a run: {error}") from None
        # W&B's own step cannot decrease, but each stage and each resume starts from a lower one.
        self._run.define_metric("*", step_metric="step")

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Writes the scalars `metrics` at `step`."""
        self._run.log({**metrics, "step": step})

    def log_image(self, name: str, image: Image.Image, step: int) -> None:
        """Writes the RGB `image` under `name` at `step`."""
        self._run.log({name: self._wandb.Image(image), "step": step})

    def finalize(self, is_successful: bool) -> None:
        """Ends the W&B run, with an exit code that tells whether the training `is_successful`."""
        self._run.finish(exit_code=0 if is_successful else 1)


ExperimentLogger = FabricLogger | WandbLogger


def require_logger(logger: Any) -> None:
    """Checks that `logger` is a Fabric logger, or the name of a logger that is installed.

    Raises:
        SlotsegError: It is neither.
    """
    if isinstance(logger, str) and logger in _REQUIRED_MODULES:
        if module_name := _REQUIRED_MODULES[logger]:
            import_extra(module_name, extra=logger)
    elif not hasattr(logger, "log_metrics"):
        raise SlotsegError(
            f"{format_option('loggers')} cannot be {logger!r}. Use tensorboard, csv or wandb."
        )


def create_logger(logger: Any, run_directory: Path, settings: dict[str, Any]) -> ExperimentLogger:
    """Opens a logger.

    Args:
        logger: A value that `require_logger` accepts.
        run_directory: The run, in whose `logs` directory a named logger writes.
        settings: The run's nested settings.
    """
    from lightning_fabric.loggers import CSVLogger, TensorBoardLogger

    log_directory = run_directory / LOGS_NAME
    if logger == "wandb":
        return WandbLogger(run_directory, settings)
    if logger == "tensorboard":
        # One version, so that a resumed run continues its curves.
        return FabricLogger(TensorBoardLogger(log_directory, name="tensorboard", version=""))
    if logger == "csv":
        return FabricLogger(CSVLogger(log_directory, name="csv"))
    return FabricLogger(logger)
