"""Trains ALOE and its question-only baseline on frozen slots."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from slotseg.core.hardware import Hardware
from slotseg.methods.vqa.aloe import PADDING_ID, Aloe, AloeConfig
from slotseg.methods.vqa.config import VqaConfig
from slotseg.methods.vqa.dataset import VOCABULARY, Vocabulary, VqaDataset
from slotseg.runs.run import Run
from slotseg.training.task import Task
from slotseg.training.trainer import Trainer

BASELINE_STAGE = "question-only"

VqaBatch = tuple[Tensor, Tensor, Tensor]
"""Token ids (batch, tokens), slots (batch, slots, slot_dim) and answer classes (batch,)."""


def build_aloe(
    config: AloeConfig, vocabulary: Vocabulary, dataset: VqaDataset, is_question_only: bool
) -> Aloe:
    """Returns an untrained model for `vocabulary` and, unless `is_question_only`, for the slots."""
    slot_dim = None if is_question_only else dataset.slots.shape[2]
    return Aloe(config, len(vocabulary.words), len(vocabulary.answers), slot_dim)


class VqaTask(Task):
    """Cross-entropy over the answer classes.

    Args:
        config: The transformer's size.
        vocabulary: The words and answers of `dataset`.
        dataset: The training questions.
        is_question_only: Whether to train the baseline, which ignores the slots.
    """

    model: Aloe
    label = "Training answers"

    def __init__(
        self,
        config: AloeConfig,
        vocabulary: Vocabulary,
        dataset: VqaDataset,
        is_question_only: bool,
    ) -> None:
        super().__init__()
        self.example_count = len(dataset.questions)
        self._dataset = dataset
        self._token_ids = vocabulary.encode_questions(dataset.questions)
        self._answer_classes = torch.tensor(
            [vocabulary.answers.index(question.answer) for question in dataset.questions]
        )
        self.model = build_aloe(config, vocabulary, dataset, is_question_only)

    def load_batch(self, indices: list[int], generator: torch.Generator) -> VqaBatch:
        """Returns the examples at `indices`, padded to the longest of their questions."""
        token_ids = self._token_ids[indices]
        max_length = int((token_ids != PADDING_ID).sum(1).max())
        slots = self._dataset.slots[self._dataset.image_indices[indices]]
        return token_ids[:, :max_length], slots, self._answer_classes[indices]

    def forward(self, batch: VqaBatch, progress: Tensor) -> dict[str, Tensor]:
        """Returns the loss of `batch`, under the key "answers"."""
        token_ids, slots, answer_classes = batch
        return {"answers": F.cross_entropy(self.model(token_ids, slots), answer_classes)}


def train_vqa_models(config: VqaConfig, run: Run, dataset: VqaDataset, hardware: Hardware) -> None:
    """Trains the question-only baseline as a stage, and then the model that sees the slots.

    Args:
        config: The run's settings.
        run: A started run, which receives the vocabulary and the weights.
        dataset: The training questions.
        hardware: The device to train on.
    """
    vocabulary = Vocabulary.from_questions(dataset.questions)
    run.save_record(VOCABULARY, vocabulary)
    trainer = Trainer(hardware, config.training.seed)
    build_task = partial(VqaTask, config.model, vocabulary, dataset)

    baseline, baseline_train = run.get_stage(BASELINE_STAGE), config.training.baseline_train
    baseline.start(baseline_train, run.read_data_digest())
    # The last argument of `fit` names a random stream, so changing it changes the weights.
    trainer.fit(
        partial(build_task, is_question_only=True),
        baseline_train,
        baseline,
        "Training the baseline",
    )
    trainer.fit(
        partial(build_task, is_question_only=False), config.training.train, run, "Training answers"
    )
