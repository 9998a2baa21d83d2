"""The shipped recipe's last round, which trains the layers after the transformer blocks.

The blocks stay frozen, so each image is encoded once, and the objectness prior stays valid.
"""

from functools import partial

import numpy as np

from slotseg.core.hardware import Hardware
from slotseg.core.progress import track_progress
from slotseg.core.randomness import derive_seed
from slotseg.methods.instance.config import BankRoundConfig, InstanceConfig
from slotseg.methods.instance.model import InstanceModel
from slotseg.methods.instance.training.copy_paste import CopyPasteSampler
from slotseg.methods.instance.training.feature_bank import (
    BankBuilder,
    EncodedCrops,
    FeatureBankTask,
)
from slotseg.methods.instance.training.pseudo_labels import label_with_instance_model
from slotseg.methods.training_data import TrainingData
from slotseg.runs.run import Run
from slotseg.training.trainer import Trainer


def train_bank_round(
    config: InstanceConfig,
    run: Run,
    parent_run: Run,
    data: TrainingData,
    hardware: Hardware,
    minutes: float | None = None,
) -> None:
    """Runs the round of `config.training.bank_round`, and finishes `run` with its weights.

    Args:
        config: The settings of `run`.
        run: The started run.
        parent_run: The model that labels the images, and that training starts from.
        data: The unlabelled images.
        hardware: The device and precision.
        minutes: A time budget for the steps, which replaces their count.
    """
    settings = config.training.bank_round
    assert settings is not None
    stage = run.get_stage("bank")
    if not stage.is_finished:
        stage.start(config, run.read_data_digest())
        bank = _build_bank(config, settings, stage, parent_run, data, hardware)
        build_task = partial(FeatureBankTask, config, bank, parent_run, hardware)
        Trainer(hardware, config.training.seed).fit(
            build_task, settings.train, stage, "round", minutes
        )
    head = InstanceModel.from_run(parent_run, config.model, hardware, optimize=False).head
    weights = head.state_dict()
    for name, tensor in stage.read_weights().items():
        weights[name].lerp_(tensor.to(weights[name]), settings.update_fraction)
    run.finish(head)


def _build_bank(
    config: InstanceConfig,
    settings: BankRoundConfig,
    stage: Run,
    parent_run: Run,
    data: TrainingData,
    hardware: Hardware,
) -> list[EncodedCrops]:
    """Labels and encodes images with the model of `parent_run`, whose backbone `stage` records."""
    seed = config.training.seed
    training = config.training.replace(
        max_images=settings.max_images, labels=settings.labels, image_scales=(1,)
    )
    config = config.replace(training=training)
    model = InstanceModel.from_run(parent_run, config.model, hardware)
    stage.bind_backbone(model.backbone)
    examples = label_with_instance_model(model, config, data)
    sampler = CopyPasteSampler(examples, settings.synthetic_fraction, settings.hard_fraction)
    size = min(model.backbone.compute_input_size(1, 1))
    crops = (
        sampler.sample_image(
            index % len(examples), size, np.random.default_rng(derive_seed(seed, "bank", index))
        )
        for index in range(settings.crop_count)
    )
    encoded_crops = BankBuilder(model, config).encode_crops(crops)
    return list(track_progress(encoded_crops, "Encoding crops", settings.crop_count))
