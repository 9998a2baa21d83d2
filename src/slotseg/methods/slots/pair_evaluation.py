"""Compares a run's pair scores with the ground truth."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt

from slotseg.core.hardware import Hardware
from slotseg.core.randomness import seed_global_generators
from slotseg.core.types import Batch, Labels, Pixels, compute_cell_centers, resize_labels
from slotseg.datasets.base import Sample
from slotseg.evaluation.protocols import Protocol
from slotseg.evaluation.segmentation import relabel_sequentially
from slotseg.io.images import resize_image
from slotseg.methods.slots.config import SlotsConfig
from slotseg.methods.slots.priors.base import PairScorer, PredictorScorer, score_by_cosine
from slotseg.methods.slots.priors.pairs import Pairs, PairsConfig
from slotseg.methods.slots.teacher import FeatureReader, load_projection, open_feature_reader
from slotseg.runs.run import Run

_CONTINUOUS_PAIRS = PairsConfig(count=4096)
_PATCH_PAIRS = PairsConfig(count=64, dense=True)
_ANCHOR_COLOR = 255, 0, 0


class LabelledPairs(NamedTuple):
    """Uniform pairs of points. Each array has one entry for each pair."""

    cosine: np.ndarray
    """The cosine of the teacher's features."""
    prior: np.ndarray
    """The predictor's score."""
    same: np.ndarray
    """Whether the two points have the same ground-truth label."""
    on_objects: np.ndarray
    """Whether both points lie on objects."""


class PairEvaluator:
    """Applies a run's teacher and predictor to annotated images. It needs no trained slot model.

    Args:
        config: The run's settings.
        run: Holds the projection, and the predictor if there is one.
        hardware: The device and precision.
        protocol: Crops the images.
        reader: The run's teacher, if it is already loaded.
    """

    def __init__(
        self,
        config: SlotsConfig,
        run: Run,
        hardware: Hardware,
        protocol: Protocol,
        reader: FeatureReader | None = None,
    ) -> None:
        self._config = config
        self._protocol = protocol
        self._device = hardware.device
        self._reader = reader or open_feature_reader(config, run, hardware)
        self._projection = load_projection(config, run, self._reader)
        self._scorer: PairScorer = score_by_cosine
        stage = run.get_stage("predictor")
        if stage.is_started:
            widths = self._projection.channels, self._projection.appearance_channels
            predictor = stage.load_model(partial(config.training.predictor.model.build, *widths))
            self._scorer = PredictorScorer(predictor.to(self._device))

    @torch.no_grad()
    def score_pairs(self, samples: list[Sample]) -> LabelledPairs:
        """Scores uniform pairs in `samples`, at the same type of position as the pair loss reads.

        Pairs with a point that the ground truth ignores are left out.
        """
        is_dense = self._config.training.pair_loss.pairs.dense
        pairs_config = _PATCH_PAIRS if is_dense else _CONTINUOUS_PAIRS
        tables = []
        with seed_global_generators("pair AUC"):
            for sample in samples:
                batch, ground_truth = self._read_sample(sample)
                assert batch.teacher is not None
                pairs = pairs_config.sample_pairs(batch.teacher.features)
                labels = torch.from_numpy(ground_truth)[None, ..., None].to(self._device)
                first, second = (side[..., 0] for side in pairs.sample_grid(labels, "nearest"))
                is_scored = (first >= 0) & (second >= 0)
                if is_dense:
                    is_scored &= ~torch.eye(first.shape[1], dtype=torch.bool, device=self._device)
                columns = [
                    score_by_cosine(batch, pairs),
                    self._scorer(batch, pairs),
                    (first == second).float(),
                    ((first > 0) & (second > 0)).float(),
                ]
                tables.append(torch.stack(columns)[:, is_scored].cpu())
        cosine, prior, same, on_objects = torch.cat(tables, 1).numpy()
        return LabelledPairs(cosine, prior, same > 0, on_objects > 0)

    @torch.no_grad()
    def render_prior_map(self, sample: Sample) -> Pixels:
        """Returns the prior between one patch and each other, as an image (rows, columns, 3).

        That patch is the innermost of the largest object, and is red.
        """
        batch, ground_truth = self._read_sample(sample)
        assert batch.teacher is not None
        height, width = batch.teacher.features.shape[1:3]
        labels = resize_labels(ground_truth, height, width)
        largest_label = np.bincount(labels[labels > 0], minlength=1).argmax()
        depths = distance_transform_edt(np.pad(labels == largest_label, 1))[1:-1, 1:-1]
        anchor = int(depths.argmax())
        positions = compute_cell_centers(height, width, self._device).view(1, -1, 1, 2)
        pairs = Pairs(positions[:, anchor, None].expand_as(positions), positions)
        scores = self._scorer(batch, pairs).flatten().clamp(0, 1).cpu().numpy()
        pixels = np.repeat(255 * scores[:, None], 3, 1).astype(np.uint8)
        pixels[anchor] = _ANCHOR_COLOR
        return pixels.reshape(height, width, 3)

    def _read_sample(self, sample: Sample) -> tuple[Batch, Labels]:
        pixels = self._protocol.crop_array(sample.read_image())
        if size := self._config.prior_image_size:
            pixels = resize_image(pixels, size, size)
        layers = self._reader.read_layers(self._reader.prepare_input(pixels))
        teacher = self._projection(layers[None].to(self._device))
        ground_truth = self._protocol.crop_array(sample.read_ground_truth())
        return Batch(None, teacher), relabel_sequentially(ground_truth)
