"""The interface between the API and each method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from slotseg.core.config import Config, flatten_settings, merge_overrides
from slotseg.core.drawing import concatenate_horizontally, draw_overlay
from slotseg.core.errors import SlotsegError, format_command, format_option
from slotseg.core.hardware import Hardware
from slotseg.core.progress import format_count, log_message
from slotseg.core.types import Labels, Pixels, resize_labels
from slotseg.datasets import find_training_split, open_dataset, open_validation_split
from slotseg.datasets.base import MAX_DETECTIONS, Dataset
from slotseg.datasets.splits import parse_split_roles
from slotseg.evaluation.masks import SlotScores
from slotseg.evaluation.protocols import get_protocol
from slotseg.evaluation.segmentation import relabel_sequentially
from slotseg.io.cache import hash_array, hash_value
from slotseg.io.entries import Inputs
from slotseg.io.images import resize_image
from slotseg.io.packed import hash_file_contents
from slotseg.io.sources import Source, SourceImage
from slotseg.methods.leakage import (
    iterate_renderings,
    record_training_images,
    select_held_out_images,
)
from slotseg.methods.mask_scores import score_masks
from slotseg.methods.segmenter import Segmenter
from slotseg.methods.training_data import TrainingData, log_unused_labels
from slotseg.pretrained import format_run_name
from slotseg.runs.run import Run

EXAMPLE_COUNT = 8
EXAMPLE_SIZE = 128
MAX_MONITORED_SAMPLES = 64
"""The number of images or windows that a run is scored on while it trains."""
Scores = Any
"""A named tuple whose type is the method's `scores_type`."""


class EvalOptions(NamedTuple):
    """The arguments of `slotseg.eval` that reach a method."""

    settings: Mapping[str, Any]
    split: str | None = None
    protocol: str | None = None
    slots: int | None = None
    samples: int | None = None
    plot: bool = False
    include_training: bool = False
    subset: slice = slice(None)
    max_detections: int | None = None

    @property
    def scores_training_data(self) -> bool:
        """Whether the user asked for training data, by the option or by naming that split."""
        return self.include_training or parse_split_roles(self.split or "") == {"train"}

    def open_dataset(self, path: Path) -> Dataset:
        """Opens the split and subset of the data set `path` under the chosen protocol.

        Raises:
            SlotsegError: If the data set or an option is invalid, or the subset is empty.
        """
        dataset = open_dataset(path, self.split)
        protocol = get_protocol(self.protocol or dataset.protocol).name
        if self.max_detections is not None and protocol != "coco":
            raise SlotsegError(
                f"{format_option('max_detections', self.max_detections)} needs "
                f"{format_option('protocol', 'coco')}; the {protocol} protocol has no cap."
            )
        if dataset.unlabelled:
            count = format_count(len(dataset.unlabelled), "image")
            log_message(f"Not scored: {count} in {path} without a mask.")
        subset = dataset.slice_groups(self.subset)
        if not subset.samples:
            count = format_count(len(dataset.samples), "image")
            raise SlotsegError(f"{format_option('subset')} selects none of the {count} in {path}.")
        max_detections = self.max_detections or MAX_DETECTIONS
        return subset._replace(protocol=protocol, max_detections=max_detections)


class CheckpointValidation(NamedTuple):
    """The result of `Method.validate_checkpoint`.

    Attributes:
        scores: The scores on part of the validation split, or None if there is none.
        warnings: The signs of collapse, or None if the method has no such check.
    """

    scores: Scores | None
    warnings: list[str] | None


class Method[SomeConfig: Config](ABC):
    """Trains, loads and scores one run of a task.

    Attributes:
        run: The run directory.
        config: Its settings.
        hardware: The device to compute on.
    """

    task: ClassVar[str]
    """The value of `task` in the run's settings."""
    config_type: type[SomeConfig]
    scores_type: ClassVar[type]
    recipes: ClassVar[Mapping[str, Callable[[], Config]]]
    purpose: ClassVar[str] = "give masks"
    """What runs of other tasks cannot do, for error messages."""

    def __init__(self, run: Run, config: SomeConfig, hardware: Hardware) -> None:
        self.run, self.config, self.hardware = run, config, hardware

    @classmethod
    def open(cls, run: Run, hardware: Hardware) -> Self:
        """Opens a run that has weights or a checkpoint.

        Raises:
            SlotsegError: If the run is of another task, is corrupt or has no weights yet.
        """
        if run.read_settings().get("task") != cls.task:
            example = next(iter(cls.recipes))
            raise SlotsegError(
                f"{format_run_name(run.directory)} does not {cls.purpose}. Give a run of a recipe "
                f"such as {example}."
            )
        run.require_weights()
        return cls(run, run.read_config(cls.config_type), hardware)

    @abstractmethod
    def train(self, data: Inputs, donor: Run | None) -> Callable[[], Scores] | None:
        """Runs the unfinished stages on the training split of `data`.

        Args:
            data: A data set's path, or any input of `segment`.
            donor: The run that `slots_from` names.

        Returns:
            A function that scores the validation split, or None if there is none.
        """

    @classmethod
    @abstractmethod
    def compute_validation_digest(cls, data: Any) -> str:
        """Returns a digest of the content that `train` scores, independent of its location."""

    @abstractmethod
    def evaluate(self, data: Path, options: EvalOptions) -> Scores:
        """Scores the run on the data set `data`, without the images that it was trained on."""

    @abstractmethod
    def validate_checkpoint(self, data: Inputs) -> CheckpointValidation:
        """Quickly scores the run's current weights, and stores example images in the run.

        Args:
            data: The data that `train` was given.
        """

    def list_scoring_repositories(self) -> list[str]:
        """Returns the hub repositories that scoring downloads."""
        return []

    @abstractmethod
    def load(self, settings: Mapping[str, Any]) -> Segmenter:
        """Loads the run's model, with the overrides in `settings`."""

    def fit(self, data: TrainingData, parents: Iterable[Run] = ()) -> None:
        """Records the images of `data` as training images, and calls `train_on_images`.

        All are recorded even if `max_images` caps a stage, since stages subsample differently.

        Args:
            data: The training images.
            parents: The runs that this one derives from.
        """
        if not self.run.is_started:
            record_training_images(self.run, iterate_renderings(data.source), parents)
        self.train_on_images(data)

    def train_on_images(self, data: TrainingData) -> None:
        """Runs the unfinished stages on unlabelled images. Callers use `fit`.

        Raises:
            SlotsegError: If the method does not train on single images.
        """
        raise SlotsegError(f"This recipe gives no masks. Use {format_command('train')} for it.")

    @staticmethod
    def inherit_settings(donor: Run) -> dict[str, Any]:
        """Returns the overrides that training from the run `donor` implies.

        Raises:
            SlotsegError: If the method takes no donor.
        """
        raise SlotsegError(f"{format_option('slots_from')} is for a vqa recipe. Omit it.")

    def save_examples(self, name: str, images: Iterable[Pixels]) -> None:
        """Stores a row of thumbnails as the record `name`, so that `report` needs no data."""
        thumbnails = [resize_image(image, EXAMPLE_SIZE, EXAMPLE_SIZE) for image in images]
        self.run.save_image(name, concatenate_horizontally(thumbnails))


class MaskMethod[SomeConfig: Config](Method[SomeConfig]):
    """A method that trains on images and is scored on an annotated data set."""

    scores_type: ClassVar[type] = SlotScores

    def train(self, data: Inputs, donor: Run | None) -> Callable[[], Scores] | None:
        """Trains on the training split of an annotated data set, or else on all of `data`."""
        dataset = find_training_split(data) if isinstance(data, Path) else None
        if not isinstance(data, Path) or dataset is None:
            self.fit(TrainingData(Source(data)))
            return None
        settings = flatten_settings(self.config.model_dump())
        slot_counts = (settings[key] for key in settings if f".{key}".endswith(".grouping.slots"))
        log_unused_labels(dataset, next(slot_counts, None))
        self.fit(TrainingData.from_dataset(dataset))
        return partial(self.score_validation_split, data)

    @classmethod
    def compute_validation_digest(cls, data: Any) -> str:
        """Returns a digest of the validation split's images and ground truth."""
        samples = open_validation_split(data).samples
        label_digests = [hash_array(sample.read_ground_truth()) for sample in samples]
        return hash_value([hash_file_contents(sample.path for sample in samples), label_digests])

    def evaluate(
        self, data: Path, options: EvalOptions, segmenter: Segmenter | None = None
    ) -> Scores:
        """Scores the run, or its loaded `segmenter`, on the images that it was not trained on.

        Raises:
            SlotsegError: If the data set or an option is invalid, or every image was trained on.
        """
        dataset = held_out = options.open_dataset(data)
        if not options.scores_training_data:
            held_out = select_held_out_images(dataset, data, self.run)
        if segmenter is None:
            overrides = merge_overrides(options.settings, {"grouping.slots": options.slots})
            segmenter = self.load(overrides)
        scores = self.score_dataset(segmenter, held_out)
        return scores._replace(excluded_images=len(dataset.samples) - len(held_out.samples))

    def score_validation_split(self, data: Path) -> Scores:
        """Scores the validation split of the data set `data`, and stores example images.

        Raises:
            SlotsegError: If that split is invalid, empty or made of copies of training images.
        """
        dataset = open_validation_split(data)
        held_out, segmenter = select_held_out_images(dataset, data, self.run), self.load({})
        scores = self.score_dataset(segmenter, held_out)
        self.save_validation_examples(segmenter, held_out)
        return scores._replace(excluded_images=len(dataset.samples) - len(held_out.samples))

    def validate_checkpoint(self, data: Inputs) -> CheckpointValidation:
        """Scores and checks a sample of the validation split, or checks some training images."""
        segmenter, scores = self.load({}), None
        dataset = self._sample_validation_split(data)
        if dataset:
            scores = self.score_dataset(segmenter, dataset)
            self.save_validation_examples(segmenter, dataset)
        images = TrainingData.from_dataset(dataset) if dataset else TrainingData(Source(data))
        crops = (SourceImage("", "", pixels) for pixels in images.iterate_images(EXAMPLE_COUNT))
        samples = [(crop.pixels, result.labels) for crop, result in segmenter.segment(crops)]
        if not dataset:
            self._save_overlays("masks", samples)
        object_count = sum(int(labels.max()) for _, labels in samples)
        warnings = segmenter.diagnose_results(lambda: samples, object_count)
        return CheckpointValidation(scores, warnings)

    def _sample_validation_split(self, data: Inputs) -> Dataset | None:
        if not isinstance(data, Path):
            return None
        try:
            dataset = open_validation_split(data).subsample(MAX_MONITORED_SAMPLES)
            return select_held_out_images(dataset, data, self.run)
        except SlotsegError:
            return None

    def _save_overlays(self, name: str, samples: Iterable[tuple[Pixels, Labels]]) -> None:
        overlays = (
            draw_overlay(
                resize_image(pixels, EXAMPLE_SIZE, EXAMPLE_SIZE),
                resize_labels(labels, EXAMPLE_SIZE, EXAMPLE_SIZE),
            )
            for pixels, labels in samples
        )
        self.save_examples(name, map(np.asarray, overlays))

    def score_dataset(self, segmenter: Any, dataset: Dataset) -> Scores:
        """Scores `segmenter` on every sample of `dataset`."""
        return score_masks(segmenter, dataset)

    def save_validation_examples(self, segmenter: Any, dataset: Dataset) -> None:
        """Stores some images of `dataset`, alone and with their true and predicted masks."""
        samples, protocol = dataset.subsample(EXAMPLE_COUNT).samples, get_protocol(dataset.protocol)
        crops = [
            SourceImage(sample.name, "", protocol.crop_array(sample.read_image()))
            for sample in samples
        ]
        thumbnails = [resize_image(crop.pixels, EXAMPLE_SIZE, EXAMPLE_SIZE) for crop in crops]
        self.save_examples("images", thumbnails)
        true_maps = [
            relabel_sequentially(protocol.crop_array(sample.read_ground_truth()))
            for sample in samples
        ]
        predicted_maps = [result.labels for _, result in segmenter.segment(crops)]
        for name, label_maps in ("truth", true_maps), ("masks", predicted_maps):
            self._save_overlays(name, zip(thumbnails, label_maps, strict=True))
