"""Estimates what a recipe costs, by a dry run of its stages on a few generated scenes."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from slotseg.api.generation import scenes
from slotseg.api.methods import METHODS
from slotseg.backbones.hub import record_downloads, register_download
from slotseg.core.hardware import Hardware
from slotseg.core.progress import format_duration, suppress_messages
from slotseg.methods.video_prediction.config import VideoConfig
from slotseg.runs.run import Run
from slotseg.training.profiling import CostProfiler, StageCost

_SCENE_COUNT = 3
_SCENE_SIZE = 128
_CLIP_COUNT = 1
_CLIP_SIZE = 64
_SI_PREFIXES = ("", "k", "M", "G", "T", "P", "E", "Z")


class RecipeCost(NamedTuple):
    """The cost of training a recipe. Reading the data and scoring the run come on top.

    Attributes:
        stages: The cost of each stage, in training order.
        downloads: The megabytes of each hub repository that it needs; None for an unknown size.
        hardware: The device on which the stages were timed.
    """

    stages: list[StageCost]
    downloads: dict[str, int | None]
    hardware: Hardware

    def format_table(self) -> str:
        """Returns a table of the stages and their total, followed by the downloads."""
        rows = [("Stage", "Steps", "Batch", "Parameters", "FLOPs", "Memory", "Time")]
        for stage in self.stages:
            rows.append(
                (
                    "/".join(stage.stage_path) or "main",
                    f"{stage.steps:,}",
                    f"{stage.batch_size:,}",
                    _format_si(stage.parameter_count),
                    _format_si(stage.steps * stage.step_flops),
                    _format_si(stage.memory_bytes, "B"),
                    format_duration(stage.seconds),
                )
            )
        total_flops = _format_si(sum(stage.steps * stage.step_flops for stage in self.stages))
        peak_memory = _format_si(max((stage.memory_bytes for stage in self.stages), default=0), "B")
        total_time = format_duration(sum(stage.seconds for stage in self.stages))
        rows.append(("total", "", "", "", total_flops, peak_memory, total_time))
        name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [
            "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)])
            for name, *cells in rows
        ]
        downloads = [
            name if megabytes is None else f"{name} ({megabytes} MB)"
            for name, megabytes in self.downloads.items()
        ]
        lines.append(f"Downloads, once: {', '.join(downloads) or 'none'}")
        lines.append(
            f"Timed on this machine's {self.hardware.device.type}. Reading and scoring come on "
            "top, and max_epochs lowers the steps on small data."
        )
        return "\n".join(lines)


def estimate_cost(config: Any, hardware: Hardware) -> RecipeCost:
    """Profiles every stage of a method's `config` on `hardware`, in a temporary directory.

    Random weights stand in for published ones that are not cached, except the default backbone's.
    """
    profiler = CostProfiler()
    with TemporaryDirectory() as name, suppress_messages(), record_downloads() as downloads:
        data = _generate_data(config, Path(name) / "data")
        method = METHODS[config.task](Run(Path(name) / "run", profiler), config, hardware)
        method.train(data, None)
        for repository in method.list_scoring_repositories():
            register_download(repository)
    return RecipeCost(profiler.stages, downloads, hardware)


def _generate_data(config: Any, directory: Path) -> Path:
    if not isinstance(config, VideoConfig):
        return scenes(directory, count=_SCENE_COUNT, size=_SCENE_SIZE)
    # Training also takes windows at double speed.
    frame_count = 2 * config.model.window_length
    return scenes(directory, count=_CLIP_COUNT, size=_CLIP_SIZE, frames=frame_count)


def _format_si(value: float, unit: str = "") -> str:
    exponent = 0
    while value >= 999.5 and exponent < len(_SI_PREFIXES) - 1:
        value /= 1000
        exponent += 1
    return f"{value:.3g} {_SI_PREFIXES[exponent]}{unit}".strip()
