"""Trains, scores and queries a question-answering run."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch

from slotseg.core.errors import SlotsegError, format_option
from slotseg.core.hardware import Hardware
from slotseg.core.types import Pixels
from slotseg.datasets import find_training_split, open_dataset, open_validation_split
from slotseg.datasets.base import Dataset
from slotseg.datasets.questions import Question
from slotseg.evaluation.answers import compute_accuracies
from slotseg.evaluation.protocols import get_protocol
from slotseg.io.cache import hash_value
from slotseg.io.entries import Inputs
from slotseg.io.packed import hash_file_contents
from slotseg.methods.base import MaskMethod
from slotseg.methods.leakage import record_training_images
from slotseg.methods.slots.method import SlotsMethod
from slotseg.methods.slots.segmenter import SlotSegmenter
from slotseg.methods.training_data import TrainingData
from slotseg.methods.vqa.config import VqaConfig
from slotseg.methods.vqa.dataset import (
    VOCABULARY,
    VqaDataset,
    build_vqa_dataset,
    encode_slots,
    require_questions,
)
from slotseg.methods.vqa.recipes import build_scenes_vqa_recipe, build_super_clevr_vqa_recipe
from slotseg.methods.vqa.training import BASELINE_STAGE, build_aloe, train_vqa_models
from slotseg.runs.records import Record
from slotseg.runs.run import Run

ANSWERS_STAGE = "answers"
"""The stage in which a packaged slot model holds a vqa run that reads its slots."""

_PROTOCOL = Record("protocol", str)
"""The evaluation protocol of the training data, whose crop also applies to new images."""


class AnswerScores(NamedTuple):
    """Question-answering accuracy.

    Attributes:
        accuracy: Percentages under the keys "count", "attr", "judge" and "overall".
        question_only: The same for the baseline, which sees no image.
        questions: The number of scored questions.
        excluded_images: The number of images that were left out as training images.
    """

    accuracy: dict[str, float]
    question_only: dict[str, float]
    questions: int
    excluded_images: int = 0


class VqaMethod(MaskMethod[VqaConfig]):
    """ALOE on a frozen slot model, which the stage "slots" holds and which gives the masks."""

    task = "vqa"
    config_type = VqaConfig
    scores_type = AnswerScores
    purpose = "answer questions"
    recipes: ClassVar = {
        "scenes/vqa": build_scenes_vqa_recipe,
        "super-clevr/vqa": build_super_clevr_vqa_recipe,
    }

    _parent_run: Run | None = None

    @classmethod
    def open(cls, run: Run, hardware: Hardware) -> Self:
        """Opens a vqa run, or the one in the `ANSWERS_STAGE` of a slot run.

        Raises:
            SlotsegError: If `run` is neither, is corrupt or has no weights yet.
        """
        stage = run.get_stage(ANSWERS_STAGE)
        if not stage.is_started:
            return super().open(run, hardware)
        method = super().open(stage, hardware)
        method._parent_run = run
        return method

    @staticmethod
    def inherit_settings(donor: Run) -> dict[str, Any]:
        """Returns the override that makes `donor` the slot model.

        Raises:
            SlotsegError: `donor` is not a finished slot run.
        """
        if donor.read_settings().get("task") != SlotsMethod.task or not donor.is_finished:
            raise SlotsegError(
                f"{format_option('slots_from')} takes a finished slot run, and {donor.directory} "
                "is not one."
            )
        return {"model.slots": donor.read_settings()}

    def train(self, data: Inputs, donor: Run | None) -> Callable[[], AnswerScores]:
        """Trains or copies the slot model, and then trains the baseline and ALOE.

        Args:
            data: The directory of a data set with questions.
            donor: A finished slot run to copy, or None to train the slot model.

        Returns:
            A function that scores the validation split.

        Raises:
            SlotsegError: `data` has no questions, or the run exists with other settings.
        """
        if not isinstance(data, Path):
            raise SlotsegError("A vqa recipe needs the directory of a data set with questions.")
        dataset = find_training_split(data) or open_dataset(data, "train")
        require_questions(dataset)
        if self.run.is_started:
            self.run.require_settings(self.config)

        slots_run = self._slots_method.run
        if donor is None:
            self._slots_method.fit(TrainingData.from_dataset(dataset))
        elif not slots_run.is_started:
            slots_run.copy_from(donor)
        slots_run.require_settings(self.config.model.slots)

        vqa_dataset = build_vqa_dataset(self.load({}), dataset)
        if not self.run.is_started:
            images = (sample.read_image() for sample in dataset.samples)
            record_training_images(self.run, images, parents=[slots_run])
        digest = hash_value([slots_run.read_data_digest(), vqa_dataset.questions])
        self.run.start(self.config, digest)
        self.run.save_record(_PROTOCOL, dataset.protocol)
        train_vqa_models(self.config, self.run, vqa_dataset, self.hardware)
        return partial(self.score_validation_split, data)

    @classmethod
    def compute_validation_digest(cls, data: Any) -> str:
        """Returns a digest of the validation split's questions and images."""
        dataset = open_validation_split(data)
        image_paths = [sample.path for sample in dataset.samples]
        return hash_file_contents([require_questions(dataset), *image_paths])

    def load(self, settings: Mapping[str, Any]) -> SlotSegmenter:
        """Loads the slot model, with the overrides in `settings`."""
        return self._slots_method.load(settings)

    def score_dataset(self, segmenter: SlotSegmenter, dataset: Dataset) -> AnswerScores:
        """Scores ALOE and the baseline on the questions about `dataset`."""
        vqa_dataset = build_vqa_dataset(segmenter, dataset)
        questions = vqa_dataset.questions
        answers = self._predict_answers(vqa_dataset, is_question_only=False)
        baseline_answers = self._predict_answers(vqa_dataset, is_question_only=True)
        return AnswerScores(
            accuracy=compute_accuracies(questions, answers),
            question_only=compute_accuracies(questions, baseline_answers),
            questions=len(questions),
        )

    def save_validation_examples(self, segmenter: SlotSegmenter, dataset: Dataset) -> None:
        """Stores nothing, since the comparison page shows no masks for this task."""

    def answer_question(self, pixels: Pixels, question: str) -> str:
        """Returns the answer to `question` about uint8 `pixels` of shape (height, width, 3).

        Raises:
            SlotsegError: `question` is empty, too long, or has a word outside the vocabulary.
        """
        self.run.require_record(VOCABULARY).require_known_words(question)
        segmenter = self.load({})
        protocol = get_protocol(self.run.require_record(_PROTOCOL))
        image = segmenter.resize_to_input(protocol.crop_array(pixels))
        dataset = VqaDataset(
            questions=[Question(image="", text=question, answer="")],
            image_indices=torch.tensor([0]),
            slots=encode_slots(segmenter, image[None]),
        )
        (answer,) = self._predict_answers(dataset, is_question_only=False)
        return answer

    @property
    def _slots_method(self) -> SlotsMethod:
        slots_run = self._parent_run or self.run.get_stage("slots")
        return SlotsMethod(slots_run, self.config.model.slots, self.hardware)

    @torch.no_grad()
    def _predict_answers(self, dataset: VqaDataset, is_question_only: bool) -> list[str]:
        vocabulary = self.run.require_record(VOCABULARY)
        run = self.run.get_stage(BASELINE_STAGE) if is_question_only else self.run
        model = run.load_model(
            partial(build_aloe, self.config.model, vocabulary, dataset, is_question_only)
        )
        batch_size = self.config.inference.batch_size
        batches = zip(
            vocabulary.encode_questions(dataset.questions).split(batch_size),
            dataset.image_indices.split(batch_size),
            strict=True,
        )
        logits = torch.cat([model(ids, dataset.slots[indices]) for ids, indices in batches])
        return [vocabulary.answers[index] for index in logits.argmax(1).tolist()]
