"""Writes generated scenes as a data set."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from PIL import Image
from pydantic import Field, model_validator

from slotseg.core.config import Config
from slotseg.core.errors import SlotsegError, format_option
from slotseg.core.files import read_json, write_atomically, write_json
from slotseg.core.palette import build_label_image
from slotseg.core.progress import track_progress
from slotseg.io.frames import DEFAULT_FRAME_RATE, format_frame_name
from slotseg.io.output_guard import lock_directory
from slotseg.io.ownership import DirectoryLayout
from slotseg.io.video_writer import open_video_writer
from slotseg.synthetic.scenes.flat import generate_flat_scene, generate_turning_clip
from slotseg.synthetic.scenes.motion import generate_clip
from slotseg.synthetic.scenes.questions import generate_questions
from slotseg.synthetic.scenes.render import Scene, generate_scene

INDEX = "scenes.json"
QUESTIONS = "questions.json"
_LAYOUT = DirectoryLayout(
    "scenes",
    (INDEX, QUESTIONS, "images", "videos", "masks"),
    images=("images", "videos"),
    is_dataset=True,
)


class ScenesConfig(Config):
    """The parameters of a generated data set."""

    count: int = Field(ge=1, le=1_000_000)
    """The number of images or clips."""
    size: int = Field(ge=32, le=2048)
    """Image width and height in pixels."""
    seed: int = Field(ge=0)
    """Selects the series of scenes."""
    frames: int | None = Field(None, ge=2, le=100_000)
    """The length of each clip, or None for single images."""
    style: Literal["shaded", "flat", "turns"] = "shaded"
    """Multi-part objects, tetrominoes, or clips of a ball that turns at random."""

    @model_validator(mode="after")
    def _validate_style(self) -> Self:
        if self.style == "flat" and self.frames:
            raise ValueError(f"style 'flat' has no clips; omit {format_option('frames')}")
        if self.style == "turns" and not self.frames:
            raise ValueError(f"style 'turns' has only clips; add {format_option('frames', 15)}")
        return self


def write_scenes(config: ScenesConfig, directory: Path) -> None:
    """Writes the data set, unless `directory` already holds it in full.

    Args:
        config: What to generate.
        directory: The output directory.

    Raises:
        SlotsegError: `directory` holds scenes with other parameters, or other conflicting files.
    """
    with lock_directory(directory, _LAYOUT):
        settings = config.model_dump(exclude_defaults=True)
        if (directory / INDEX).exists():
            stored_index = read_json(directory / INDEX)
            if not isinstance(stored_index, dict) or stored_index.get("settings") != settings:
                raise SlotsegError(
                    f"{directory} holds other scenes. Choose another {format_option('out')}."
                )
            if "scenes" in stored_index:
                return
        # An index without "scenes" marks an interrupted job, which the same command may redo.
        write_json(directory / INDEX, {"settings": settings})
        write_item = partial(_write_clip if config.frames else _write_scene, config, directory)
        with ThreadPoolExecutor(2) as pool:
            entries = pool.map(write_item, range(config.count))
            scenes = list(track_progress(entries, "Drawing scenes", config.count))
        questions = [question for scene in scenes for question in scene.pop("questions", ())]
        if questions:
            write_json(directory / QUESTIONS, {"questions": questions}, indent=None)
        write_json(directory / INDEX, {"settings": settings, "scenes": scenes}, indent=None)


def _write_scene(config: ScenesConfig, directory: Path, index: int) -> dict[str, Any]:
    generate = generate_flat_scene if config.style == "flat" else generate_scene
    scene = generate(config.seed, index, config.size)
    name = f"{index:06}.png"
    _save_png(Image.fromarray(scene.image), directory / "images" / name)
    _save_png(build_label_image(scene.mask), directory / "masks" / name)
    questions = []
    if config.style == "shaded":
        rng = np.random.default_rng([config.seed, index, 1])
        questions = [
            {"image_filename": name, "question": question, "answer": answer}
            for question, answer in generate_questions(scene.objects, rng)
        ]
    return {"image": name, "objects": _list_objects(scene), "questions": questions}


def _write_clip(config: ScenesConfig, directory: Path, index: int) -> dict[str, Any]:
    stem = f"{index:06}"
    generate = generate_turning_clip if config.style == "turns" else generate_clip
    scenes = generate(config.seed, index, config.size, config.frames or 0)
    objects = None
    with (
        write_atomically(directory / "videos" / f"{stem}.mp4") as temporary_path,
        open_video_writer(temporary_path, DEFAULT_FRAME_RATE, lossless=True) as add_frame,
    ):
        for frame_index, scene in enumerate(scenes):
            add_frame(scene.image)
            mask_path = directory / "masks" / f"{format_frame_name(stem, frame_index)}.png"
            _save_png(build_label_image(scene.mask), mask_path)
            if frame_index == 0:
                objects = _list_objects(scene)
    return {"video": f"{stem}.mp4", "objects": objects}


def _list_objects(scene: Scene) -> list[dict[str, Any]]:
    return [{"id": label} | item._asdict() for label, item in enumerate(scene.objects, 1)]


def _save_png(image: Image.Image, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, "PNG", compress_level=1)
