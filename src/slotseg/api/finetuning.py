"""From a user's annotations, example photos or review to a model that knows their classes."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import median
from typing import NamedTuple

from slotseg.api.methods import open_method
from slotseg.api.options import PathLike, Settings, expand_output_path, resolve_run
from slotseg.core.config import merge_overrides
from slotseg.core.errors import SlotsegError, format_command, format_option
from slotseg.core.files import compute_file_digest
from slotseg.core.hardware import Hardware, select_hardware
from slotseg.core.progress import format_count, log_message
from slotseg.datasets import find_labelled_splits
from slotseg.datasets.base import Dataset, Sample
from slotseg.datasets.class_names import ClassNames
from slotseg.io.cache import hash_value
from slotseg.io.class_examples import list_class_examples
from slotseg.io.listing import require_path
from slotseg.io.output_guard import lock_directory
from slotseg.io.ownership import DirectoryLayout
from slotseg.io.packed import hash_file_contents
from slotseg.methods.class_models import load_classifier
from slotseg.methods.instance.config import InferenceConfig, InstanceConfig
from slotseg.methods.instance.model import SHIPPED_RUN
from slotseg.methods.instance.recipes import (
    CLASSIFICATION_CROPS,
    build_finetuning_config,
    build_supervised_inference,
)
from slotseg.methods.instance.training.finetuning import FINETUNED, Finetuned, Finetuner
from slotseg.methods.instance.training.object_scale import estimate_typical_diameter
from slotseg.methods.instance.training.sample_selection import (
    select_validation_images,
    split_by_polarity,
    subsample_training_images,
)
from slotseg.methods.model_digest import compute_model_digest
from slotseg.reporting.review_file import Review, read_review
from slotseg.runs.records import Record
from slotseg.runs.run import Run, RunMismatchError
from slotseg.runs.storage import RUN_FILES

_MAX_OBJECTS_FOR_CROPS = 20
_VALIDATION_DIGEST = Record("validation-digest", str)


class _Plan(NamedTuple):
    data_key: object
    """Changes with anything that is trained on."""
    inference: InferenceConfig
    train: Callable[[Finetuner], None]
    validation: list[Sample] | None = None


def finetune(
    data: PathLike,
    out: PathLike,
    *,
    model: PathLike | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    overwrite: bool = False,
    settings: Settings = None,
    device: str = "auto",
) -> Finetuned:
    """Fine-tunes a model on your objects and classes. The same call again resumes.

    Args:
        data: A data set with masks or boxes, a directory with a subdirectory of photos for each
            class, or the `review.json` that a report saves.
        out: The directory of the new run, which `segment` and `load` take as `model`.
        model: The run to start from. By default, the shipped model or the reviewed run.
        minutes: The time limit of training, without the scoring.
        seed: The seed of the data order and the augmentation.
        overwrite: Whether a run of other data or settings in `out` is replaced.
        settings: Config overrides by dotted key.
        device: "auto", "cpu", "cuda" or "mps".

    Returns:
        The class names, and the scores before and after on data that neither model trained on.

    Raises:
        SlotsegError: If `data` has no valid labels, `model` is not an instance model, or `out`
            holds something else.
    """
    path, run, hardware = require_path(data), Run(expand_output_path(out)), select_hardware(device)
    review = read_review(path)
    parent_run = _resolve_parent_run(model, review, path)
    base = build_finetuning_config(_read_parent_config(parent_run, run, hardware))
    overrides = merge_overrides(settings, {"minutes": minutes, "seed": seed})
    plan = _plan_finetuning(path, review, base, base.apply_overrides(overrides).training.max_images)
    inference = plan.inference
    if load_classifier(parent_run):
        # The parent's stored examples fix how objects are embedded.
        inference = inference.replace(roi_crops=base.inference.roi_crops)
    config = base.replace(inference=inference).apply_overrides(overrides)
    # The classifier is fitted on predictions, so here the inference is part of the identity.
    digest = hash_value(
        [compute_model_digest(parent_run), plan.data_key, config.inference.model_dump(mode="json")]
    )
    validation_digest = _hash_samples(plan.validation or [])
    with lock_directory(run.directory, DirectoryLayout("finetune", RUN_FILES)):
        _start_run(run, config, digest, overwrite)
        get_finetuner = cache(lambda: Finetuner(run, parent_run, config, hardware))
        if not run.is_finished:
            plan.train(get_finetuner())
        if plan.validation and run.read_record(_VALIDATION_DIGEST) != validation_digest:
            get_finetuner().score_on_validation(plan.validation)
            run.save_record(_VALIDATION_DIGEST, validation_digest)
    return run.require_record(FINETUNED)


def _resolve_parent_run(model: PathLike | None, review: Review | None, path: Path) -> Run:
    if model is not None:
        parent_run = resolve_run(model)
    elif review and review.run:
        parent_run = review.run
    else:
        parent_run = SHIPPED_RUN
    if review and review.model_digest != compute_model_digest(parent_run):
        raise SlotsegError(
            f"{path} reviews another model's results. Give that run as {format_option('model')}."
        )
    return parent_run


def _read_parent_config(parent_run: Run, run: Run, hardware: Hardware) -> InstanceConfig:
    config = open_method(parent_run, hardware).config
    if not isinstance(config, InstanceConfig):
        raise SlotsegError(
            f"{parent_run.directory} is a run of another method. Start from the shipped model, or "
            f"from a run of {format_command('discover')} or {format_command('finetune')}."
        )
    if parent_run.directory.resolve() == run.directory.resolve():
        raise SlotsegError(
            f"{run.directory} is the model to start from. Choose another {format_option('out')}."
        )
    return config


def _start_run(run: Run, config: InstanceConfig, digest: str, overwrite: bool) -> None:
    try:
        run.start(config, digest)
    except RunMismatchError:
        if not overwrite:
            raise SlotsegError(
                f"{run.directory} holds a run with other data or settings. Choose another "
                f"{format_option('out')}, or add {format_option('overwrite', True)} to replace it."
            ) from None
        run.delete()
        run.start(config, digest)


def _plan_finetuning(
    path: Path, review: Review | None, base: InstanceConfig, max_images: int | None
) -> _Plan:
    if review:
        return _Plan(
            review.digest,
            base.apply_overrides(review.settings).inference,
            lambda finetuner: finetuner.train_on_review(
                review.examples, review.new_names, review.image_digests
            ),
        )
    if splits := find_labelled_splits(path):
        return _plan_on_annotations(path, *splits, base, max_images)
    if photos := list_class_examples(path):
        return _Plan(
            [(name, compute_file_digest(photo)) for name, photo in photos],
            base.inference.replace(roi_crops=CLASSIFICATION_CROPS),
            lambda finetuner: finetuner.train_on_photos(photos),
        )
    raise SlotsegError(
        f"No labels were found in {path}. Give a COCO or YOLO data set, images/ beside masks/, "
        "a subdirectory of photos for each class, or a review.json."
    )


def _plan_on_annotations(
    path: Path,
    training: Dataset,
    validation: Dataset,
    base: InstanceConfig,
    max_images: int | None,
) -> _Plan:
    class_names = ClassNames(training.read_classes())
    positives, negatives = split_by_polarity(training.samples)
    if not positives:
        raise SlotsegError(f"No image in {path} has a labelled object. Label some.")
    positives, negatives = subsample_training_images(positives, negatives, max_images)
    samples = positives + negatives
    if negatives:
        empty = format_count(len(negatives), "image")
        log_message(f"Training on {empty} with an empty annotation as background.")
    if unused_count := len(training.samples) + len(training.unlabelled) - len(samples):
        unused = format_count(unused_count, "image")
        log_message(f"Not trained on: {unused} without labels, or beyond max_images.")
    objects = [sample.list_objects() for sample in positives]
    inference = build_supervised_inference(base.inference)
    diameter = estimate_typical_diameter(positives, base.replace(inference=inference))
    inference = inference.replace(scale=inference.scale.replace(typical_diameter=diameter))
    class_count = len({annotation.name for annotations in objects for annotation in annotations})
    if class_count > 1 and median(map(len, objects)) <= _MAX_OBJECTS_FOR_CROPS:
        inference = inference.replace(roi_crops=CLASSIFICATION_CROPS)
    scored = select_validation_images(validation.samples)
    return _Plan(
        [_hash_samples(samples), list(class_names), bool(scored)],
        inference,
        lambda finetuner: finetuner.train_on_annotations(samples, class_names, hold_out=not scored),
        scored,
    )


def _hash_samples(samples: list[Sample]) -> str:
    image_digest = hash_file_contents(sample.path for sample in samples)
    return hash_value([image_digest, [sample.list_objects() for sample in samples]])
