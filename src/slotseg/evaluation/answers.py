"""Question-answering accuracy."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from slotseg.datasets.questions import QUESTION_TYPES, Question


def compute_accuracies(questions: Sequence[Question], answers: Sequence[str]) -> dict[str, float]:
    """Returns the percentage of correct `answers` for each question type present, and "overall"."""
    outcomes = defaultdict(list)
    for question, answer in zip(questions, answers, strict=True):
        for key in question.question_type, "overall":
            outcomes[key].append(100 if answer == question.answer else 0)
    return {key: fmean(outcomes[key]) for key in (*QUESTION_TYPES, "overall") if key in outcomes}
