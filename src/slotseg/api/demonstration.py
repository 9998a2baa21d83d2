"""`demo`: every packaged model on sample inputs, on one page."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from skimage import data as sample_images

from slotseg.api.composition import compose
from slotseg.api.model import Model, load
from slotseg.api.options import PathLike, expand_output_path
from slotseg.api.prediction import VideoPredictor
from slotseg.core.drawing import draw_overlay
from slotseg.core.progress import track_progress
from slotseg.core.types import Pixels
from slotseg.exporters.layout import REPORT
from slotseg.io.output_guard import require_replaceable
from slotseg.pretrained import DEFAULT_MODEL
from slotseg.reporting.demo_page import SIGNATURE, Panel, Section, write_demo_page
from slotseg.reporting.tables import Table
from slotseg.synthetic.scenes.motion import generate_clip
from slotseg.synthetic.scenes.render import generate_scene

# No packaged model was trained on the scenes of this seed.
_SCENE_SEED = 3
_SCENE_SIZE = 128
_SOURCE_SCENE_COUNT = 4
_TRACKED_CLIP_SIZE = 256
_TRACKED_FRAME_COUNT = 20
_SAMPLE_COUNT = 3
_MEASUREMENTS = ("area", "perimeter", "major_axis", "minor_axis", "eccentricity", "solidity")


def demo(out: PathLike = "slotseg-demo", *, device: str = "auto") -> Path:
    """Applies the three packaged models to sample inputs, and writes the results as one page.

    Args:
        out: The directory that receives `report.html`.
        device: `auto`, `cpu` or `cuda`.

    Returns:
        The path of the page.

    Raises:
        SlotsegError: If `out` holds a `report.html` that is not a demo page.
    """
    path = require_replaceable(expand_output_path(out) / REPORT, SIGNATURE, "demo page")
    write_demo_page(path, build_demo_sections(device))
    return path


def build_demo_sections(device: str = "auto") -> list[Section]:
    """Runs the models on `device`, and returns the content of the demo page."""
    model = _load_model(DEFAULT_MODEL, device)
    builders = (
        partial(_segment_samples, model),
        partial(_track_clip, model),
        partial(_recompose_scenes, device),
        partial(_sample_futures, device),
    )
    return [build() for build in track_progress(builders, "Running the demo", len(builders))]


def _segment_samples(model: Model) -> Section:
    images = {
        "A cup": sample_images.coffee(),
        "A portrait": sample_images.astronaut(),
        "Coins": sample_images.coins(),
        "A micrograph of glands": sample_images.immunohistochemistry(),
    }
    results = model(list(images.values()))
    panels = [
        Panel(f"{name}: {len(result.objects)} objects", [np.asarray(result.plot())])
        for name, result in zip(images, results, strict=True)
    ]
    rows = [
        [str(row["id"]), *(f"{row[name]:.6g}" for name in _MEASUREMENTS)]
        for row in results[-1].table()
    ]
    return Section(
        "Objects",
        "The default model outlines each object. The table measures the glands, in pixels.",
        panels,
        Table("Measurements", ["id", *_MEASUREMENTS], rows),
    )


def _track_clip(model: Model) -> Section:
    frames = _generate_frames(0, _TRACKED_CLIP_SIZE, _TRACKED_FRAME_COUNT)
    results = model(frames, track=True)
    overlays = [np.asarray(result.plot()) for result in results]
    return Section(
        "Tracks",
        "In a video, an object keeps its id, which its colour shows.",
        [
            Panel("A generated clip", frames),
            Panel("Its tracks", overlays),
            Panel("The first frame", overlays[:1]),
            Panel("The last frame", overlays[-1:]),
        ],
    )


def _recompose_scenes(device: str) -> Section:
    indices = range(_SOURCE_SCENE_COUNT)
    scenes = [generate_scene(_SCENE_SEED, index, _SCENE_SIZE).image for index in indices]
    model = _load_model("slots-scenes", device)
    with torch.no_grad():
        reconstruction = model.decode(model.encode(scenes[:1])).images[0]
    mixtures = compose("slots-scenes", scenes, count=_SOURCE_SCENE_COUNT, device=device)
    return Section(
        "Slots",
        "slots-scenes encodes a scene as one vector for each object, and decodes any set of them.",
        [
            Panel("A generated scene", scenes[:1]),
            Panel("Its slots", [np.asarray(draw_overlay(scenes[0], model(scenes[0]).labels))]),
            Panel("Decoded from them", [reconstruction.permute(1, 2, 0).cpu().numpy()]),
            Panel(f"A mixture of {_SOURCE_SCENE_COUNT} scenes' slots", mixtures[:1]),
        ],
    )


def _sample_futures(device: str) -> Section:
    predictor = VideoPredictor("video-scenes", device=device)
    model = predictor.config.model
    frames = _generate_frames(1, model.image_size, model.window_length)
    context = frames[: model.context]
    futures = predictor.predict(context, sample_count=_SAMPLE_COUNT).frames
    samples = [
        Panel(f"Sample {number}", [*context, *future]) for number, future in enumerate(futures, 1)
    ]
    return Section(
        "Futures",
        f"video-scenes is given {model.context} frames, and samples the next {model.future}. The "
        "arm moves at random, so each sample differs.",
        [Panel("The true clip", frames), *samples],
    )


def _load_model(name: str, device: str) -> Model:
    model = load(name, device=device)
    assert isinstance(model, Model)
    return model


def _generate_frames(clip_index: int, size: int, frame_count: int) -> list[Pixels]:
    return [scene.image for scene in generate_clip(_SCENE_SEED, clip_index, size, frame_count)]
