"""Self-training, as in CutLER: in each round one model labels the images for the next."""

from functools import partial

from slotseg.backbones.pretrained import Backbone
from slotseg.core.hardware import Hardware
from slotseg.methods.instance.config import InstanceConfig
from slotseg.methods.instance.model import InstanceModel
from slotseg.methods.instance.predictor import wrap_arrays
from slotseg.methods.instance.training.bank_round import train_bank_round
from slotseg.methods.instance.training.examples import (
    TrainingExample,
    downscale_for_training,
    hash_training_data,
)
from slotseg.methods.instance.training.objectness_prior import fit_objectness_prior
from slotseg.methods.instance.training.pseudo_labels import label_with_instance_model
from slotseg.methods.instance.training.slot_labels import label_with_slot_model
from slotseg.methods.instance.training.task import InstanceTask
from slotseg.methods.slots.segmenter import SlotSegmenter
from slotseg.methods.slots.training.stages import SlotStages
from slotseg.methods.training_data import TrainingData
from slotseg.runs.run import Run
from slotseg.training.trainer import Trainer

_MAX_SLOT_LABELLED_IMAGES = 1000


def run_self_training(
    config: InstanceConfig, run: Run, data: TrainingData, hardware: Hardware
) -> None:
    """Runs the unfinished of the rounds, the objectness prior and the bank round.

    Args:
        config: Only its `model` and `training` sections influence the weights.
        run: The unfinished run, which the last of those stages finishes.
        data: The unlabelled images.
        hardware: The device and precision.

    Raises:
        RunMismatchError: If `run` was started with other settings or images.
    """
    backbone = config.model.teacher.build(hardware)
    run.start(config, hash_training_data(config, data))
    training, has_prior = config.training, config.model.head.objectness_prior
    has_bank_round = training.bank_round is not None
    minutes = training.minutes and training.minutes / (training.rounds + has_bank_round)
    stage = run.get_stage(f"round-{training.rounds}") if has_prior or has_bank_round else run
    _train_rounds(config, run, stage, data, backbone, hardware, minutes)
    run.bind_backbone(backbone)
    if has_prior:
        last_round, stage = stage, run.get_stage("prior") if has_bank_round else run
        if not stage.is_finished:
            head = InstanceModel.from_run(last_round, config.model, hardware, optimize=False).head
            head.prior_direction = fit_objectness_prior(config, last_round, data, hardware)
            stage.start(config, run.read_data_digest())
            stage.bind_backbone(backbone)
            stage.finish(head)
    if has_bank_round:
        train_bank_round(config, run, stage, data, hardware, minutes)


def _train_rounds(
    config: InstanceConfig,
    run: Run,
    last_stage: Run,
    data: TrainingData,
    backbone: Backbone,
    hardware: Hardware,
    minutes: float | None,
) -> None:
    """Trains each round in a stage of `run`, and the last round in `last_stage`."""
    training = config.training
    parent_run: Run | None = None
    for number in range(1, training.rounds + 1):
        stage = last_stage if number == training.rounds else run.get_stage(f"round-{number}")
        if not stage.is_finished:
            round_config = config.resolve_round(number)
            stage.start(round_config, run.read_data_digest())
            stage.bind_backbone(backbone)
            if parent_run:
                parent_config = config.resolve_round(number - 1)
                model = InstanceModel.from_run(parent_run, parent_config.model, hardware)
                examples = label_with_instance_model(model, parent_config, data)
            else:
                examples = _create_first_labels(round_config, run, data, hardware)
            build_task = partial(InstanceTask, round_config, examples, parent_run, hardware)
            trainer = Trainer(hardware, training.seed)
            trainer.fit(build_task, round_config.training.train, stage, "round", minutes)
        parent_run = stage


def _create_first_labels(
    config: InstanceConfig, run: Run, data: TrainingData, hardware: Hardware
) -> list[TrainingExample]:
    """Trains the slot model of `first_labels`, and pseudo-labels the images with it."""
    slots_config, stage = config.training.first_labels, run.get_stage("first-labels")
    assert slots_config is not None
    stages = SlotStages(slots_config, stage, hardware)
    stages.train(data)
    segmenter = SlotSegmenter(stage, slots_config, hardware, stages.reader)
    count = min(data.count_images(config.training.max_images), _MAX_SLOT_LABELLED_IMAGES)
    images = (downscale_for_training(image, config.model) for image in data.iterate_images(count))
    return label_with_slot_model(segmenter, wrap_arrays(images), count)
