"""The motion stage of a run: the detector, and the scenes of the cameras that it was trained on."""

from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch

from slotseg.core.errors import SlotsegError
from slotseg.core.hardware import Hardware
from slotseg.core.progress import format_count, log_message
from slotseg.core.types import Pixels
from slotseg.io.images import resize_image
from slotseg.io.sources import Source, subsample_indices
from slotseg.methods.instance.config import InstanceConfig
from slotseg.methods.instance.embeddings import embed_mask, embed_object
from slotseg.methods.instance.model import InstanceModel
from slotseg.methods.instance.motion.background import Alignment, Background, Scene
from slotseg.methods.instance.motion.dataset import MotionDataset, read_motion_dataset
from slotseg.methods.instance.motion.detector import OBJECT_SIZE, Detector, DetectorConfig
from slotseg.methods.instance.motion.task import MotionTask
from slotseg.methods.model_digest import MOTION_STAGE
from slotseg.runs.run import Run
from slotseg.training.trainer import Trainer

_CAMERA_TENSORS = "cameras"
_MAX_EMBEDDED_OBJECTS = 48
_MAX_SCENE_ATTEMPTS = 2
_COLOR_BANDWIDTH = 40
_LOG_SIZE_BANDWIDTH = 0.4


class SceneMatch(NamedTuple):
    """A frame of a known scene with its aligned background, both at the scene's working size."""

    scene_index: int
    frame: Pixels
    background: Pixels
    alignment: Alignment


class CameraModel:
    """A trained detector with its scenes.

    Args:
        detector: The network.
        arrays: The stored backgrounds, working sizes, descriptors and embeddings.
    """

    def __init__(self, detector: Detector, arrays: dict[str, np.ndarray]) -> None:
        self.detector = detector
        self.scene_embeddings = arrays["scene_embeddings"]
        self.scenes = [
            Scene(Background(arrays[f"background{index}"]), (height, width))
            for index, (height, width) in enumerate(arrays["sizes"].tolist())
        ]
        self._descriptors = arrays["descriptors"]
        self._embeddings = arrays["embeddings"]
        self._signatures = np.stack(
            [_compute_signature(scene.background.pixels) for scene in self.scenes]
        )

    @classmethod
    def from_run(cls, run: Run, config: DetectorConfig) -> Self:
        """Loads the motion stage of `run`, whose detector has the architecture `config`.

        Raises:
            SlotsegError: If the stage lacks its scenes.
        """
        stage = run.get_stage(MOTION_STAGE)
        if (tensors := stage.read_tensors(_CAMERA_TENSORS)) is None:
            raise SlotsegError(f"{stage.directory} lacks its records. Restore them from a copy.")
        detector = stage.load_model(lambda: Detector(config))
        return cls(detector, {name: tensor.numpy() for name, tensor in tensors.items()})

    def match_scene(self, pixels: Pixels) -> SceneMatch | None:
        """Aligns the image `pixels` with the scene that it shows, or returns None."""
        indices = [0]
        if len(self.scenes) > 1:
            similarities = self._signatures @ _compute_signature(pixels)
            indices = np.argsort(-similarities)[:_MAX_SCENE_ATTEMPTS].tolist()
        for index in indices:
            scene = self.scenes[index]
            if match := scene.match_frame(pixels):
                frame, alignment = match
                background = scene.working_background.render_aligned(alignment)
                return SceneMatch(index, frame, background, alignment)
        return None

    def estimate_embedding(self, pixels: Pixels, mask: np.ndarray) -> np.ndarray:
        """Blends the stored embeddings of objects of similar colour and size.

        Running the backbone on every frame would be too slow.

        Args:
            pixels: The object's box, of shape (height, width, 3).
            mask: Its booleans, of shape (height, width).
        """
        distances = np.square(self._descriptors - _compute_descriptor(pixels, mask)).sum(1)
        embedding = np.exp((distances.min() - distances) / 2) @ self._embeddings
        return (embedding / np.linalg.norm(embedding)).astype(np.float32)


def train_motion_detector(
    config: InstanceConfig, run: Run, source: Source, model: InstanceModel, hardware: Hardware
) -> None:
    """Trains the motion stage of a run, if its input has video of a fixed camera.

    Args:
        config: The run's settings.
        run: The started run.
        source: Its input.
        model: The shipped model, which embeds some of the moving objects.
        hardware: The device and precision.
    """
    stage, training = run.get_stage(MOTION_STAGE), config.training
    if stage.is_finished or not (training.motion.train.steps and source.has_clips):
        return
    dataset = read_motion_dataset(source)
    if names := dataset.moving_camera_clips:
        others = f" and {format_count(len(names) - 1, 'other clip')}" if len(names) > 1 else ""
        log_message(
            f"The camera moves in {names[0]}{others}, so nothing is learned from motion there."
        )
    if len(dataset.observations) < training.motion.min_observations:
        return
    stage.start(training.motion, run.read_data_digest())
    arrays = _collect_camera_arrays(dataset, model)
    stage.save_tensors(_CAMERA_TENSORS, {key: torch.tensor(arrays[key]) for key in arrays})
    build_task = partial(MotionTask, config.model.detector, dataset)
    trainer = Trainer(hardware, training.seed)
    trainer.fit(build_task, training.motion.train, stage, MOTION_STAGE, training.minutes)


def _collect_camera_arrays(dataset: MotionDataset, model: InstanceModel) -> dict[str, np.ndarray]:
    descriptors, embeddings = [], []
    for index in subsample_indices(len(dataset.observations), _MAX_EMBEDDED_OBJECTS):
        observation = dataset.observations[index]
        (rows, columns), (pixels, mask) = (
            observation.window,
            observation.crop_object(dataset.frames),
        )
        box = columns.start, rows.start, mask.shape[1], len(mask)
        frame = dataset.frames[observation.frame_index].pixels
        descriptors.append(_compute_descriptor(pixels, mask))
        embeddings.append(embed_object(model, (), frame, box, mask))
    backgrounds = [scene.background.pixels for scene in dataset.scenes]
    scene_embeddings = [
        embed_mask(model, (), pixels, np.ones(pixels.shape[:2], bool)) for pixels in backgrounds
    ]
    return {
        "descriptors": np.array(descriptors),
        "embeddings": np.array(embeddings),
        "sizes": np.array([scene.working_size for scene in dataset.scenes]),
        "scene_embeddings": np.array(scene_embeddings),
        **{f"background{index}": pixels for index, pixels in enumerate(backgrounds)},
    }


def _compute_descriptor(pixels: Pixels, mask: np.ndarray) -> np.ndarray:
    """Returns an object's mean colour and log dimensions, in units of their kernel bandwidths."""
    log_sizes = np.log(np.divide([*mask.shape, mask.sum() ** 0.5], OBJECT_SIZE))
    return np.append(pixels[mask].mean(0) / _COLOR_BANDWIDTH, log_sizes / _LOG_SIZE_BANDWIDTH)


def _compute_signature(pixels: Pixels) -> np.ndarray:
    values = resize_image(pixels, 16, 16).astype(np.float32).ravel()
    return (values - values.mean()) / (values.std() + 1)
