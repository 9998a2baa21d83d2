"""Fine-tunes a trained instance model on a user's objects, and fits a classifier of them."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from slotseg.core.hardware import Hardware
from slotseg.core.progress import format_count, log_message, track_progress
from slotseg.datasets.base import Sample
from slotseg.datasets.class_names import ClassNames
from slotseg.evaluation.labelled import LabelScores, match_objects_to_slots
from slotseg.io.images import read_image
from slotseg.io.sources import subsample_indices
from slotseg.methods.class_models import load_classifier, save_classifier
from slotseg.methods.instance.config import InstanceConfig
from slotseg.methods.instance.embeddings import embed_mask
from slotseg.methods.instance.model import InstanceModel
from slotseg.methods.instance.predictor import InstancePredictor
from slotseg.methods.instance.refiner.examples import RefinerExample
from slotseg.methods.instance.training.box_masks import (
    add_box_masks,
    build_global_predictor,
    segment_subject,
)
from slotseg.methods.instance.training.classifier_fitting import (
    embed_annotations,
    fit_classifier,
    split_by_exposure,
)
from slotseg.methods.instance.training.feature_bank import BankBuilder, FeatureBankTask
from slotseg.methods.instance.training.refiner_tuning import extract_refiner_examples, tune_refiner
from slotseg.methods.instance.training.sample_predictions import (
    predict_samples,
    read_sample,
    score_model,
)
from slotseg.methods.instance.training.sample_selection import select_held_out, select_scored_images
from slotseg.methods.instance.training.supervision import (
    AnnotatedImage,
    find_unlabelled_slots,
    is_partly_labelled,
    mark_unlabelled_regions,
)
from slotseg.methods.leakage import exclude_training_images, record_training_images
from slotseg.methods.model_digest import MOTION_STAGE, REFINER_STAGE
from slotseg.postprocess.classifier import (
    ClassExamples,
    Classifier,
    concatenate_examples,
    cross_validate_classifier,
    merge_examples,
)
from slotseg.runs.records import Record
from slotseg.runs.run import Run
from slotseg.training.trainer import Trainer

# With held-out images, this fraction of the steps comes after scoring, and includes them.
_FINAL_STAGE_FRACTION = 0.3
# The fractions of a time budget that encode crops, train the head and train the refiner.
_ENCODING_TIME_FRACTION = 0.33
_HEAD_TIME_FRACTION = 0.55
_REFINER_TIME_FRACTION = 0.12
_REFINER_STEPS_PER_HEAD_STEP = 0.3
_MAX_REFINER_EXAMPLES = 2000
# A crop takes 1.3 MB at the default size.
_MAX_CROPS = 1200
_MAX_CROPS_PER_IMAGE = 250
_MIN_USES_PER_CROP = 3
_CROP_COUNT = Record("crop-count", int)


class Finetuned(NamedTuple):
    """The result of fine-tuning.

    Attributes:
        classes: The class names in the order of their ids, which count from 1.
        before: The scores of the model that fine-tuning started from.
        after: The scores of the new model, on the same data.
        scored_on: A description of that data.
    """

    classes: list[str]
    before: LabelScores
    after: LabelScores
    scored_on: str


FINETUNED = Record("finetuned", Finetuned)


class Finetuner:
    """Finishes a started run with weights, a classifier and scores.

    Args:
        run: The run to write.
        parent_run: The run to start from.
        config: The settings of `run`.
        hardware: The device and precision.
    """

    def __init__(
        self, run: Run, parent_run: Run, config: InstanceConfig, hardware: Hardware
    ) -> None:
        self._run = run
        self._parent_run = parent_run
        self._config = config
        self._hardware = hardware
        self._parent_inference = parent_run.read_config(InstanceConfig).inference
        self._parent_classifier = load_classifier(parent_run)
        self._parent_model = self._load_model(parent_run)
        self._global_predictor = build_global_predictor(self._parent_model, config.inference)
        run.bind_backbone(self._parent_model.backbone)

    def train_on_photos(self, photos: Sequence[tuple[str, Path]]) -> None:
        """Fits the classifier on `photos`: a class name and the path of a photo of one object."""
        roi_crops, embeddings = self._config.inference.roi_crops, []
        for _, path in track_progress(photos, "Embedding", len(photos)):
            pixels = read_image(path)
            mask = segment_subject(self._global_predictor, pixels)
            embeddings.append(embed_mask(self._parent_model, roi_crops, pixels, mask))
        images = (read_image(path) for _, path in photos)
        record_training_images(self._run, images, parents=[self._parent_run])
        names, count = [name for name, _ in photos], len(photos)
        examples = ClassExamples(np.stack(embeddings), names, range(count), [False] * count)
        self._train_classifier(examples, {})

    def train_on_review(
        self,
        examples: ClassExamples,
        new_names: Mapping[str, str | None],
        image_digests: Sequence[str],
    ) -> None:
        """Fits the classifier on the objects of a review.

        Args:
            examples: The labelled embeddings.
            new_names: The new name of each of the parent's classes or clusters; None drops it.
            image_digests: The digests of the images that `examples` come from.
        """
        record_training_images(self._run, [], [self._parent_run], image_digests)
        self._train_classifier(examples, new_names)

    def train_on_annotations(
        self, samples: list[Sample], class_names: list[str], *, hold_out: bool
    ) -> None:
        """Trains the head and the refiner, and fits the classifier.

        Args:
            samples: The annotated images, at least one of which has an object.
            class_names: The declared classes, in id order.
            hold_out: Whether some images are first held out and scored, and trained on last.
        """
        images = (sample.read_image() for sample in samples)
        record_training_images(self._run, images, parents=[self._parent_run])
        held_out = select_held_out(samples, self._parent_run) if hold_out else []
        held_out_groups = {sample.group for sample in held_out}
        first_samples = [sample for sample in samples if sample.group not in held_out_groups]
        fraction = 1 - _FINAL_STAGE_FRACTION if held_out else 1
        stage = self._train_stage("first", self._parent_run, first_samples, fraction, 1)
        classifier = self._fit_on_annotations(
            stage, self._parent_run, first_samples, class_names, fraction
        )
        result = self._compare_models(stage, classifier, held_out)
        if held_out:
            fraction = _FINAL_STAGE_FRACTION
            first_stage = stage
            stage = self._train_stage("last", first_stage, samples, fraction, fraction)
            classifier = self._fit_on_annotations(
                stage, first_stage, samples, class_names, fraction
            )
        self._finish_run(stage, classifier, result._replace(classes=classifier.names))

    def score_on_validation(self, samples: list[Sample]) -> None:
        """Replaces the finished run's scores by those on the annotated `samples`."""
        classifier = load_classifier(self._run)
        assert classifier is not None
        self._run.save_record(FINETUNED, self._compare_models(self._run, classifier, samples))

    def _train_classifier(
        self, examples: ClassExamples, new_names: Mapping[str, str | None]
    ) -> None:
        """Fits the classifier, and keeps the parent's weights, refiner and motion detector."""
        parent = self._parent_classifier and self._parent_classifier.rename_classes(new_names)
        classifier = fit_classifier(parent, [*filter(None, new_names.values())], examples)
        unseen, seen = split_by_exposure(examples, self._parent_classifier)
        before = after = LabelScores()
        if not unseen.names:
            log_message("There are no scores: the parent model was trained on all these images.")
        elif parent:
            before = LabelScores(named_rightly=parent.compute_accuracy(unseen))
            fixed_examples = merge_examples(seen, parent.get_examples())
            after = LabelScores(named_rightly=cross_validate_classifier(unseen, fixed_examples))
        else:
            after = LabelScores(named_rightly=cross_validate_classifier(unseen, seen))
        scored_on = f"{format_count(len(unseen.names), 'example')} that it had not been trained on"
        self._run.get_stage(MOTION_STAGE).copy_from(self._parent_run.get_stage(MOTION_STAGE))
        result = Finetuned(classifier.names, before, after, scored_on)
        self._finish_run(self._parent_run, classifier, result)

    def _train_stage(
        self,
        name: str,
        initial_run: Run,
        samples: list[Sample],
        step_fraction: float,
        learning_rate_scale: float,
    ) -> Run:
        stage, config = self._run.get_stage(name), self._config
        if stage.is_finished:
            return stage
        stage.start(config, self._run.read_data_digest())
        images = (sample.read_image() for sample in samples)
        record_training_images(stage, images, parents=[initial_run])
        training, builder = config.training, BankBuilder(self._parent_model, config)
        schedule = training.train.replace(
            steps=round(step_fraction * training.train.steps),
            learning_rate=learning_rate_scale * training.train.learning_rate,
        )
        minutes = training.minutes and step_fraction * training.minutes
        if stage.read_record(_CROP_COUNT) is None:
            max_counts = [
                step_fraction * min(_MAX_CROPS, _MAX_CROPS_PER_IMAGE * len(samples)),
                schedule.steps * schedule.batch_size / _MIN_USES_PER_CROP,
            ]
            if minutes:
                encoding_seconds = 60 * _ENCODING_TIME_FRACTION * minutes
                max_counts.append(encoding_seconds / builder.measure_crop_seconds())
            stage.save_record(_CROP_COUNT, max(schedule.batch_size, int(min(max_counts))))
        bank = builder.build_bank(self._complete_labels(samples), stage.require_record(_CROP_COUNT))
        build_task = partial(FeatureBankTask, config, bank, initial_run, self._hardware)
        step_minutes = minutes and _HEAD_TIME_FRACTION * minutes
        trainer = Trainer(self._hardware, training.seed)
        trainer.fit(build_task, schedule, stage, name, step_minutes, is_limit=True)
        return stage

    def _complete_labels(self, samples: list[Sample]) -> list[Sample]:
        """Gives boxes their masks, and marks the unknown regions of partly labelled images."""
        training, inference = self._config.training, self._parent_inference
        if training.has_complete_labels:
            annotations = [self._add_masks(read_sample(sample)).objects for sample in samples]
        else:
            grouping = inference.grouping.replace(
                confidence=training.labels.ignore_threshold, alternative_weight=0
            )
            inference = inference.replace(grouping=grouping, roi_crops=(), use_refiner=False)
            predictor = InstancePredictor(self._parent_model, inference)
            results = predict_samples(predictor, samples, "Reading labels")
            annotations = mark_unlabelled_regions(
                ((self._add_masks(image), prediction) for image, prediction in results),
                training.labels.positive_threshold,
            )
        return [
            sample._replace(read_objects=objects.copy)
            for sample, objects in zip(samples, annotations, strict=True)
        ]

    def _fit_on_annotations(
        self,
        stage: Run,
        initial_run: Run,
        samples: list[Sample],
        class_names: list[str],
        step_fraction: float,
    ) -> Classifier:
        """Fits the refiner and the classifier on the predictions of the head that `stage` holds.

        Unannotated predictions are the classifier's negative examples.
        """
        inference, training = self._config.inference, self._config.training
        predictor = InstancePredictor(self._load_model(stage), inference.replace(use_refiner=False))
        parts, unlabelled = [], []
        refiner_examples: list[RefinerExample] = []
        max_object_count = max(1, _MAX_REFINER_EXAMPLES // len(samples))
        results = predict_samples(predictor, samples, "Embedding")
        for index, (image, prediction) in enumerate(results):
            masked_image = self._add_masks(image)
            slots = match_objects_to_slots(image.objects, prediction)
            embeddings = embed_annotations(predictor, masked_image, prediction, slots)
            names = [image.objects[object_index].name for object_index in embeddings]
            parts.append(ClassExamples.from_image(index, list(embeddings.values()), names))
            is_unlabelled = find_unlabelled_slots(masked_image.render_labels(), prediction)
            unlabelled.append((len(image.objects), prediction.vectors[is_unlabelled]))
            indices = subsample_indices(len(image.objects), max_object_count)
            refiner_examples += extract_refiner_examples(image, indices, prediction, slots)
        refiner_steps = round(_REFINER_STEPS_PER_HEAD_STEP * step_fraction * training.train.steps)
        tune_refiner(
            stage,
            initial_run,
            refiner_examples,
            Trainer(self._hardware, training.seed),
            refiner_steps if inference.use_refiner else 0,
            training.minutes and _REFINER_TIME_FRACTION * step_fraction * training.minutes,
        )
        positives = concatenate_examples(parts)
        for index, (labelled_count, candidates) in enumerate(unlabelled):
            # In a positive image, an object that resembles the annotated ones may lack its label.
            is_similar = positives.has_near_neighbor(candidates) & (labelled_count > 0)
            if not is_partly_labelled(labelled_count, int(is_similar.sum())):
                negatives = candidates[~is_similar]
                parts.append(ClassExamples.from_image(index, negatives, [None] * len(negatives)))
        return fit_classifier(self._parent_classifier, class_names, concatenate_examples(parts))

    def _compare_models(
        self, trained_run: Run, classifier: Classifier, samples: list[Sample]
    ) -> Finetuned:
        """Scores the parent and `trained_run` on those `samples` that neither was trained on."""
        unseen = exclude_training_images(samples, trained_run)
        if len(unseen) < len(samples):
            excluded = format_count(len(samples) - len(unseen), "image")
            log_message(f"Left out of the scores: {excluded} that the model was trained on.")
        samples = select_scored_images(unseen)
        parent_predictor = InstancePredictor(self._parent_model, self._parent_inference)
        predictor = InstancePredictor(self._load_model(trained_run), self._config.inference)
        return Finetuned(
            classes=classifier.names,
            before=score_model(parent_predictor, self._parent_classifier, samples),
            after=score_model(predictor, classifier, samples),
            scored_on=f"{format_count(len(samples), 'image')} that it had not been trained on",
        )

    def _finish_run(self, trained_run: Run, classifier: Classifier, result: Finetuned) -> None:
        if empty_classes := classifier.list_empty_classes():
            names = ", ".join(empty_classes)
            log_message(f"These classes have no example, and will never be predicted: {names}.")
        ClassNames(classifier.names).warn_about_similar_names()
        save_classifier(self._run, classifier)
        self._run.save_record(FINETUNED, result)
        self._run.get_stage(REFINER_STAGE).copy_from(trained_run.get_stage(REFINER_STAGE))
        self._run.copy_weights_from(trained_run)

    def _load_model(self, run: Run) -> InstanceModel:
        return InstanceModel.from_run(run, self._config.model, self._hardware)

    def _add_masks(self, image: AnnotatedImage) -> AnnotatedImage:
        objects = add_box_masks(self._global_predictor, image.pixels, image.objects)
        return image._replace(objects=objects)
