"""The stages of a slot run, in order: teacher, features, predictor, pair scores, slots."""

from collections.abc import Callable
from functools import cached_property, partial
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from slotseg.core.config import Config
from slotseg.core.hardware import Hardware
from slotseg.core.progress import log_message, track_progress
from slotseg.core.randomness import create_generator, seed_global_generators
from slotseg.core.types import Batch, to_image_tensor
from slotseg.io.cache import hash_array, hash_value
from slotseg.io.sources import subsample_indices
from slotseg.layers.blocks import normalize_pixels
from slotseg.layers.lpips import Lpips
from slotseg.methods.slots.config import SlotsConfig
from slotseg.methods.slots.decoders.autoencoder import Autoencoder
from slotseg.methods.slots.decoders.diffusion import DiffusionDecoderConfig
from slotseg.methods.slots.encoders.vit import VitEncoderConfig
from slotseg.methods.slots.model import SlotModel
from slotseg.methods.slots.plugins import record_plugins
from slotseg.methods.slots.priors.base import PairScorer
from slotseg.methods.slots.priors.pairs import Pairs, PairsConfig, Scores
from slotseg.methods.slots.priors.predictor import Predictor
from slotseg.methods.slots.priors.threshold import compute_score_histogram
from slotseg.methods.slots.projection import PcaProjection
from slotseg.methods.slots.teacher import (
    FeatureReader,
    build_projection,
    load_projection,
    open_feature_reader,
)
from slotseg.methods.slots.training.features import (
    Features,
    LiveFeatures,
    PackedFeatures,
    VariableSizeFeatures,
    fit_projection,
)
from slotseg.methods.slots.training.pair_weights import (
    LivePairLoss,
    StoredPairLoss,
    compute_pair_scores,
)
from slotseg.methods.slots.training.pixel_tasks import AutoencoderTask, MaeTask
from slotseg.methods.slots.training.predictor_task import PredictorTask
from slotseg.methods.slots.training.task import SlotsTask, SlotTrainingInputs
from slotseg.methods.training_data import TrainingData
from slotseg.runs.records import Record
from slotseg.runs.run import Run
from slotseg.training.trainer import Trainer

TARGETS_STAGE = "targets"
"""Holds the pair scores and latents while the slot model trains."""
SLOTS_SEED_NAME = "Training slots"

_PREDICTOR_TIME_FRACTION = 0.3
_PROJECTION_IMAGE_COUNT = 400
_HISTOGRAM_IMAGE_COUNT = 64
_HISTOGRAM_PAIR_COUNT = 4096
_GPU_BATCH_SIZE = 64


class PriorRecord(NamedTuple):
    """The distribution of a run's pair scores."""

    threshold: float
    """The score above which the prior joins a pair."""
    histogram: list[int]
    """The counts of uniform pairs in 100 bins from -1 to 1."""


PRIOR = Record("prior", PriorRecord)


class SlotStages:
    """Trains a slot run. It is also the `PriorContext` of the run's prior.

    Args:
        config: The settings.
        run: Receives the results, and holds any finished stages.
        hardware: The device and precision.
    """

    def __init__(self, config: SlotsConfig, run: Run, hardware: Hardware) -> None:
        self._config = config
        self._run = run
        self._trainer = Trainer(hardware, config.training.seed)
        self._batch_size = 1 if hardware.device.type == "cpu" else _GPU_BATCH_SIZE
        self.hardware = hardware
        self.reader: FeatureReader | None = None

    def train(self, data: TrainingData) -> None:
        """Runs the unfinished stages on `data`.

        Raises:
            SlotsegError: If the run has other settings or data, or weights cannot be loaded.
        """
        self.start(data)
        if self._run.is_finished:
            return
        build_task = self.prepare_task()
        training = self._config.training
        minutes = training.minutes
        if minutes and self._run.get_stage("predictor").is_started:
            minutes *= 1 - _PREDICTOR_TIME_FRACTION
        self._trainer.fit(build_task, training.train, self._run, SLOTS_SEED_NAME, minutes)
        targets = self._run.get_stage(TARGETS_STAGE)
        if targets.is_started:
            targets.delete()

    def start(self, data: TrainingData) -> None:
        """Reads `data`, and starts the run or checks that it has these settings and data."""
        config, run = self._config, self._run
        if run.is_started:
            run.require_settings(config)
        if config.needs_teacher and config.model.teacher.kind == "pretrained":
            self.reader = open_feature_reader(config, run, self.hardware)
        self._read_data(data)
        if not run.is_started:
            self._check_pretrained_weights()
        run.start(config, self._data_digest)
        record_plugins(run, config)

    def prepare_task(self) -> Callable[[], SlotsTask]:
        """Runs every stage before the slot model's, and returns a builder of its task."""
        config = self._config
        features = self._features if config.model.reads_teacher else None
        pair_loss = self._build_pair_loss()
        autoencoder = self._load_autoencoder()
        latents = None
        if autoencoder is not None:
            latents = self._load_targets("latents", partial(self._encode_images, autoencoder))
        inputs = SlotTrainingInputs(self._images, features, latents, pair_loss)
        projection = self._projection if config.model.reads_teacher else None

        def build_task() -> SlotsTask:
            return SlotsTask(config, _build_model(config, projection, autoencoder), inputs)

        return build_task

    def train_predictor(self) -> Predictor | None:
        """Returns the feature predictor, training it as a stage; None if there is one image."""
        features = self._features
        if len(features) < 2:
            log_message("One image leaves none to validate a predictor, so pairs score by cosine.")
            return None
        training = self._config.training
        minutes = training.minutes and training.minutes * _PREDICTOR_TIME_FRACTION
        task = self._trainer.fit(
            partial(PredictorTask, training.predictor, features, self._projection),
            training.predictor.train,
            self._start_stage("predictor", training.predictor),
            "Training the predictor",
            minutes,
        )
        return task.model.requires_grad_(False)

    def _read_data(self, data: TrainingData) -> None:
        image_size = self._config.model.image_size
        max_images = self._config.training.max_images
        self._data = data
        self._images: np.ndarray | None = None
        self._feature_keys: list[str] = []
        if image_size:
            self._images = data.pack_images(image_size, max_images)
            self._data_digest = hash_array(self._images)
        elif self.reader:
            images = data.iterate_images(max_images)
            self._feature_keys = self.reader.cache_layers(images, data.count_images(max_images))
            self._data_digest = hash_value(self._feature_keys)

    def _check_pretrained_weights(self) -> None:
        """Fails before hours go into the stages, while the settings can still be changed."""
        model = self._config.model
        if isinstance(model.encoder, VitEncoderConfig) and model.encoder.pretrained:
            model.encoder.load_pretrained_weights(model.image_size or 0)
        if isinstance(model.decoder, DiffusionDecoderConfig) and model.decoder.autoencoder.name:
            model.decoder.autoencoder.load_pretrained_weights()
        if self._config.training.lpips.weight:
            Lpips(self._config.training.lpips)

    def _start_stage(self, name: str, config: Config) -> Run:
        stage = self._run.get_stage(name)
        stage.start(config, self._data_digest)
        return stage

    @cached_property
    def _prior_images(self) -> np.ndarray:
        config = self._config
        return self._data.pack_images(config.prior_image_size, config.training.max_images)

    @cached_property
    def _trained_reader(self) -> FeatureReader:
        config = self._config
        if self.reader is None:
            mae = config.training.mae
            build_task = partial(MaeTask, mae.model, self._prior_images)
            stage = self._start_stage("mae", mae)
            self._trainer.fit(build_task, mae.train, stage, "Training the MAE")
            self.reader = open_feature_reader(config, self._run, self.hardware)
        self._run.bind_backbone(self.reader.teacher)
        return self.reader

    @cached_property
    def _projection(self) -> PcaProjection:
        reader = self._trained_reader
        stage = self._run.get_stage("basis")
        if not stage.is_finished:
            if self._images is None:
                indices = subsample_indices(len(self._feature_keys), _PROJECTION_IMAGE_COUNT)
                keys = [self._feature_keys[index] for index in indices]
            else:
                indices = subsample_indices(len(self._images), _PROJECTION_IMAGE_COUNT)
                keys = reader.cache_layers(self._prior_images[indices], len(indices))
            projection = build_projection(self._config, reader)
            fit_projection(projection, reader.read_cached_layers(keys), len(keys))
            stage.finish(projection)
        projection = load_projection(self._config, self._run, reader)
        return projection.cpu() if self._images is None else projection

    @cached_property
    def _features(self) -> Features:
        reader, projection = self._trained_reader, self._projection
        if self._images is None:
            return VariableSizeFeatures(reader, self._feature_keys, projection)
        if self._config.training.cache_features:
            return PackedFeatures(reader, self._prior_images, projection, self._config.model.basis)
        return LiveFeatures(reader, self._prior_images, projection)

    @cached_property
    def _scorer(self) -> PairScorer:
        return self._config.training.prior.build_scorer(self)

    def _build_pair_loss(self) -> LivePairLoss | StoredPairLoss | None:
        training = self._config.training
        if training.prior.kind == "none":
            return None
        if self._run.read_record(PRIOR) is None:
            histogram = compute_score_histogram(self._sample_scores())
            threshold = training.prior.choose_threshold(
                histogram, self._config.model.grouping.slots
            )
            self._run.save_record(PRIOR, PriorRecord(threshold, histogram.tolist()))
        threshold = self._run.require_record(PRIOR).threshold

        def compute_weights(scores: Scores) -> Scores:
            return training.prior.compute_weights(scores, threshold)

        if self._images is None:
            return LivePairLoss(self._scorer, compute_weights, training.pair_loss.pairs)
        compute_scores = partial(
            compute_pair_scores,
            self._score_images,
            len(self._images),
            training.pair_loss,
            self._batch_size,
        )
        scores = self._load_targets("pair-scores", compute_scores)
        return StoredPairLoss(scores, compute_weights, training.pair_loss)

    def _sample_scores(self) -> np.ndarray:
        """Scores uniform pairs, at the same type of position as the pair loss reads."""
        pairs_config = self._config.training.pair_loss.pairs
        if not pairs_config.dense:
            pairs_config = PairsConfig(count=_HISTOGRAM_PAIR_COUNT)
        image_count = len(self._feature_keys if self._images is None else self._images)
        grid_size = self._config.training.grid_size
        rng = create_generator("histogram")
        scores = []
        with seed_global_generators("histogram"):
            for index in subsample_indices(image_count, _HISTOGRAM_IMAGE_COUNT):
                pairs = pairs_config.sample_pairs(torch.empty(1, grid_size, grid_size, 0))
                scores.append(self._score_images([index], pairs, rng).flatten())
        return torch.cat(scores).cpu().numpy()

    def _score_images(
        self, indices: list[int], pairs: Pairs, rng: torch.Generator | None = None
    ) -> Scores:
        training = self._config.training
        device = self.hardware.device
        scorer = self._scorer
        images, teacher = None, None
        if training.prior.needs_images:
            images = to_image_tensor(self._prior_images[indices]).to(device)
        if training.prior.needs_teacher:
            rng = rng or torch.Generator()
            teacher = self._features.read_grid(indices, training.grid_size, rng, device)
        second = None if pairs.second is None else pairs.second.to(device)
        with torch.no_grad(), self.hardware.autocast():
            return scorer(Batch(images, teacher), Pairs(pairs.first.to(device), second)).float()

    def _load_targets(self, name: str, compute_targets: Callable[[], Tensor]) -> Tensor:
        """Computes a tensor once for the run, so that resuming does not compute it again."""
        stage = self._start_stage(TARGETS_STAGE, self._config.training.pair_loss.pairs)
        stored = stage.read_tensors(name)
        if stored is not None:
            # A copy, since Windows deletes no file that is still mapped.
            return stored[name].clone()
        targets = compute_targets()
        stage.save_tensors(name, {name: targets})
        return targets

    def _load_autoencoder(self) -> Autoencoder | None:
        decoder = self._config.model.decoder
        if not isinstance(decoder, DiffusionDecoderConfig):
            return None
        assert self._images is not None
        config = decoder.autoencoder
        if config.name:
            with seed_global_generators("autoencoder"):
                autoencoder = Autoencoder(config)
            autoencoder.network.load_state_dict(config.load_pretrained_weights())
            return autoencoder
        build_task = partial(AutoencoderTask, config, self._images)
        stage = self._start_stage("autoencoder", config)
        schedule = self._config.training.autoencoder_train
        return self._trainer.fit(build_task, schedule, stage, "Training the VAE").model

    @torch.no_grad()
    def _encode_images(self, autoencoder: Autoencoder) -> Tensor:
        assert self._images is not None
        device = self.hardware.device
        autoencoder.to(device).eval()
        latents = []
        progress = track_progress(range(len(self._images)), "Encoding images", len(self._images))
        for indices in batched(progress, self._batch_size):
            images = to_image_tensor(self._images[list(indices)]).to(device)
            with self.hardware.autocast():
                latents.append(autoencoder.encode(normalize_pixels(images)).cpu())
        return torch.cat(latents).contiguous()


def _build_model(
    config: SlotsConfig, projection: PcaProjection | None, autoencoder: Autoencoder | None
) -> SlotModel:
    """Builds a model with its initial weights."""
    model = SlotModel(config.model, projection)
    encoder = config.model.encoder
    if isinstance(encoder, VitEncoderConfig) and encoder.pretrained:
        weights = encoder.load_pretrained_weights(config.model.image_size or 0)
        model.get_submodule("encoder.vit").load_state_dict(weights)
    if autoencoder is not None:
        model.get_submodule("decoder.autoencoder").load_state_dict(autoencoder.state_dict())
    return model
