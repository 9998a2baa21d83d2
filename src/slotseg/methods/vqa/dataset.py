"""Tokenises questions, and pairs each with the slots of its image."""

import difflib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from slotseg.core.errors import SlotsegError, format_command
from slotseg.datasets.base import Dataset
from slotseg.datasets.questions import Question, read_questions, tokenize_text
from slotseg.io.listing import normalize_name
from slotseg.methods.slots.segmenter import SlotSegmenter
from slotseg.methods.training_data import pack_samples
from slotseg.methods.vqa.aloe import MAX_TOKENS, PADDING_ID
from slotseg.runs.records import Record


@dataclass(frozen=True)
class Vocabulary:
    """The words and answers of the training questions, each sorted.

    Attributes:
        words: The word with token id `i` is `words[i - 1]`.
        answers: The answer classes.
    """

    words: list[str]
    answers: list[str]

    @classmethod
    def from_questions(cls, questions: list[Question]) -> Self:
        """Collects the distinct words and answers of `questions`."""
        words = {word for question in questions for word in tokenize_text(question.text)}
        return cls(sorted(words), sorted({question.answer for question in questions}))

    def encode_questions(self, questions: list[Question]) -> Tensor:
        """Returns padded token ids of shape (questions, tokens). Unknown words become padding.

        Raises:
            SlotsegError: A question has more than `MAX_TOKENS` words.
        """
        ids_by_word = {word: token_id for token_id, word in enumerate(self.words, start=1)}
        sequences = []
        for question in questions:
            words = tokenize_text(question.text)
            if len(words) > MAX_TOKENS:
                raise SlotsegError(
                    f"A question has {len(words)} words, and the limit is {MAX_TOKENS}. Shorten it."
                )
            token_ids = [ids_by_word.get(word, PADDING_ID) for word in words]
            sequences.append(torch.tensor(token_ids, dtype=torch.long))
        return pad_sequence(sequences, batch_first=True, padding_value=PADDING_ID)

    def require_known_words(self, text: str) -> None:
        """Validates a user's question.

        Raises:
            SlotsegError: `text` has no words, or a word outside the vocabulary.
        """
        words = tokenize_text(text)
        if not words:
            raise SlotsegError(f"The question {text!r} has no words.")
        for word in words:
            if word not in self.words:
                matches = difflib.get_close_matches(word, self.words, n=1)
                hint = f"Did you mean {matches[0]!r}?" if matches else "Rephrase the question."
                raise SlotsegError(f"The word {word!r} is not in this run's vocabulary. {hint}")


VOCABULARY = Record("vocabulary", Vocabulary)
"""The vocabulary that the run was trained with."""


class VqaDataset(NamedTuple):
    """Questions with the frozen slots of their images.

    Attributes:
        questions: The questions and their ground-truth answers.
        image_indices: Each question's index into `slots`, of shape (questions,).
        slots: Floats of shape (images, slots, slot_dim).
    """

    questions: list[Question]
    image_indices: Tensor
    slots: Tensor


def build_vqa_dataset(segmenter: SlotSegmenter, dataset: Dataset) -> VqaDataset:
    """Encodes the images of one split, and selects the questions about them.

    Args:
        segmenter: The frozen slot model.
        dataset: A split of a data set with questions.

    Raises:
        SlotsegError: The split has no questions, or two of its images have the same file name.
    """
    indices_by_name: dict[str, int] = {}
    for index, sample in enumerate(dataset.samples):
        if indices_by_name.setdefault(normalize_name(sample.path.name), index) != index:
            raise SlotsegError(
                f"Questions identify images by file name, and two are named {sample.path.name}. "
                "Rename one."
            )
    questions = [
        question
        for question in read_questions(require_questions(dataset))
        if normalize_name(question.image) in indices_by_name
    ]
    if not questions:
        raise SlotsegError(f"{dataset.questions} has no question about this split's images.")
    image_indices = [indices_by_name[normalize_name(question.image)] for question in questions]
    images = pack_samples(dataset, segmenter.config.model.image_size or 0)
    return VqaDataset(questions, torch.tensor(image_indices), encode_slots(segmenter, images))


def encode_slots(segmenter: SlotSegmenter, images: np.ndarray) -> Tensor:
    """Computes ALOE's visual input.

    Args:
        segmenter: The frozen slot model.
        images: uint8 pixels of shape (images, size, size, 3).

    Returns:
        Floats of shape (images, slots, slot_dim), on the CPU. Position and scale are appended if
        the slots have a pose, since their vectors are then invariant to both.
    """
    slots = segmenter.encode_array(images)
    return torch.cat([slots.vectors, *(slots.pose or ())], 2).cpu()


def require_questions(dataset: Dataset) -> Path:
    """Returns the path of the data set's question file.

    Raises:
        SlotsegError: The data set has none.
    """
    if dataset.questions is None:
        raise SlotsegError(
            f"This data has no questions. Use Super-CLEVR or {format_command('scenes')}."
        )
    return dataset.questions
