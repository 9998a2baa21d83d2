"""Fine-tunes the mask refiner on a user's masks, so that it follows their outlines."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from pycocotools import mask as coco_mask

from slotseg.core.config import Config
from slotseg.core.segmentation import Prediction, compute_box, crop_to_box
from slotseg.core.types import resize_labels
from slotseg.io.images import resize_image
from slotseg.methods.instance.embeddings import ImageCrop
from slotseg.methods.instance.refiner.examples import RefinerExample
from slotseg.methods.instance.refiner.inference import REFINER_RUN
from slotseg.methods.instance.refiner.network import CROP_SIZE, RefinerConfig
from slotseg.methods.instance.refiner.training import RefinerTask
from slotseg.methods.instance.training.supervision import AnnotatedImage
from slotseg.methods.model_digest import REFINER_STAGE
from slotseg.runs.run import Run
from slotseg.training.schedule import TrainConfig
from slotseg.training.trainer import Trainer

_CONTEXT = 2
_MAX_REGION_SIZE = 2 * CROP_SIZE
_MIN_AREA = 20
_MIN_EXAMPLE_COUNT = 10
_BATCH_SIZE = 16
_MAX_EPOCHS = 30
_LEARNING_RATE = 1e-3


class _StageConfig(Config):
    model: RefinerConfig
    """The network."""
    train: TrainConfig
    """The schedule."""


def extract_refiner_examples(
    image: AnnotatedImage,
    object_indices: Sequence[int],
    prediction: Prediction,
    matched_slots: Mapping[int, int],
) -> Iterator[RefinerExample]:
    """Yields the surroundings of annotated objects, at no more than the refiner's resolution.

    Args:
        image: Annotations that are crowds, or only boxes, are skipped.
        object_indices: The annotations to extract.
        prediction: The head's unrefined masks of `image`.
        matched_slots: The slot of each annotation that the head detects.
    """
    labels = image._replace(objects=[item for item in image.objects if item.rle]).render_labels()
    for index in object_indices:
        annotation = image.objects[index]
        if annotation.is_crowd or not annotation.rle or coco_mask.area(annotation.rle) < _MIN_AREA:
            continue
        crop = ImageCrop.from_box(image.pixels, annotation.box, _CONTEXT)
        height, width = crop.pixels.shape[:2]
        region = crop.left, crop.top, width, height
        scale = min(1, _MAX_REGION_SIZE / max(height, width))
        size = max(1, round(scale * height)), max(1, round(scale * width))
        # Label 2 is the object, and label 1 is all others.
        is_target = crop_to_box(coco_mask.decode(annotation.rle), region) > 0
        crop_labels = np.where(is_target, np.uint8(2), crop_to_box(labels, region) > 0)
        crop_labels = resize_labels(crop_labels, *size)
        if not (crop_labels == 2).any():
            continue
        head_mask = None
        if index in matched_slots:
            is_predicted = crop_to_box(prediction.slot_map, region) == matched_slots[index]
            head_mask = resize_labels(is_predicted * np.uint8(255), *size)
        yield RefinerExample(
            pixels=resize_image(crop.pixels, *size).copy(),
            labels=crop_labels,
            label=2,
            box=compute_box(crop_labels == 2),
            head_mask=head_mask if head_mask is not None and head_mask.any() else None,
        )


def tune_refiner(
    run: Run,
    initial_run: Run,
    examples: list[RefinerExample],
    trainer: Trainer,
    max_steps: int,
    minutes: float | None,
) -> None:
    """Gives `run` a refiner stage. With too few `examples` or steps, that of `initial_run`.

    Args:
        run: A started run of the instance model.
        initial_run: The run whose refiner, or else the packaged one, training starts from.
        examples: From `extract_refiner_examples`.
        trainer: The hardware and the seed.
        max_steps: The limit of the step count.
        minutes: The limit of the time.
    """
    stage, initial_stage = run.get_stage(REFINER_STAGE), initial_run.get_stage(REFINER_STAGE)
    if stage.is_finished:
        return
    if len(examples) < _MIN_EXAMPLE_COUNT or max_steps == 0:
        stage.copy_from(initial_stage)
        return
    source = initial_stage if initial_stage.is_finished else REFINER_RUN
    config = _StageConfig(
        model=RefinerConfig.parse(source.read_settings()["model"]),
        train=TrainConfig(
            steps=max_steps,
            max_epochs=_MAX_EPOCHS,
            batch_size=_BATCH_SIZE,
            learning_rate=_LEARNING_RATE,
            muon=True,
        ),
    )

    def build_task() -> RefinerTask:
        task = RefinerTask(config.model, examples)
        task.label = "Training the refiner"
        source.load_weights_into(task.model)
        return task

    stage.start(config, run.read_data_digest())
    trainer.fit(build_task, config.train, stage, REFINER_STAGE, minutes, is_limit=True)
