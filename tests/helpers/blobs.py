"""A method that segments bright connected components, for tests that need no real model."""

from typing import ClassVar, Literal

import numpy as np
import torch
from PIL import Image
from scipy import ndimage

from slotseg.core.config import Config
from slotseg.core.segmentation import Prediction, Proposal
from slotseg.io.cache import hash_array, hash_value
from slotseg.methods.base import MaskMethod
from slotseg.methods.segmenter import Segmenter


class Grouping(Config):
    slots: int | None = None
    confidence: float = 0.5


class Scale(Config):
    size: float | None = None


class BlobsInference(Config):
    quality: str = "fast"
    grouping: Grouping = Grouping()
    scale: Scale = Scale()
    refine: bool = False


class BlobsTraining(Config):
    seed: int = 0


class BlobsConfig(Config):
    task: Literal["blobs"] = "blobs"
    inference: BlobsInference = BlobsInference()
    training: BlobsTraining = BlobsTraining()


class BlobSegmenter(Segmenter):
    mask_type = "blobs"
    is_recurrent = True

    def __init__(self, run, config):
        super().__init__()
        self.run = run
        self.config = config

    def forward(self, images):
        raise NotImplementedError

    def diagnose_results(self, load_samples, object_count):
        return []

    def predict(self, images, memory=None):
        for image in images:
            BlobsMethod.segmented.append(image.name)
            slot_map, object_count = ndimage.label(image.pixels.max(2) > 100)
            colors = np.ones((object_count + 1, 3), np.float32)
            colors[slot_map] = image.pixels + np.float32(1)
            vectors = colors / np.linalg.norm(colors, axis=1, keepdims=True)
            # Confidence rises with each frame, so tests can detect a lost clip memory.
            frame_count = (memory or {}).get("frame_count", np.zeros(1))
            confidences = np.full(object_count + 1, 0.6 + frame_count[0] / 1000)
            if memory is not None:
                memory["frame_count"] = frame_count + 1
            proposals = []
            if self.config.inference.grouping.confidence < 0.1:
                proposals = [
                    Proposal((1, 2, 5, 3), np.tri(3, 5, dtype=bool), 0.125, vectors[-1])
                ] * 2
            yield image, Prediction(slot_map, vectors, confidences, 0, proposals)


class BlobsMethod(MaskMethod):
    task = "blobs"
    config_type = BlobsConfig
    segmented: ClassVar = []
    """The name of each image that a segmenter was given."""
    trained: ClassVar = []
    """The directory of each run that was trained."""

    def train_on_images(self, data):
        digests = [hash_array(pixels) for pixels in data.iterate_images(None)]
        self.run.start(self.config, hash_value(digests))
        if not self.run.is_finished:
            self.trained.append(self.run.directory)
            module = torch.nn.Module()
            module.register_buffer("seed", torch.tensor(self.config.training.seed))
            self.run.finish(module)

    def load(self, settings):
        return BlobSegmenter(self.run, self.config.apply_overrides(settings))


def generate_blobs(seed, shift=0):
    """Returns a 48x36 image of three colored squares, moved `shift` pixels to the right."""
    rng = np.random.default_rng(seed)
    pixels = np.zeros((36, 48, 3), np.uint8)
    for top in 2, 14, 26:
        left, size = rng.integers(0, 30), rng.integers(4, 9)
        pixels[top : top + size, left : left + size] = rng.integers(120, 256, 3)
    return np.roll(pixels, shift, 1)


def write_blobs(directory, indices, seed=0):
    """Writes an unrelated image named INDEX.png for each of `indices`, and returns `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for index in indices:
        Image.fromarray(generate_blobs([seed, index])).save(directory / f"{index}.png")
    return directory


def read_directory(directory):
    """Returns the content of every file below `directory`, by relative path."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
