"""Question files, and accuracy by question type."""

import json

import pytest

import slotseg
from slotseg.datasets.questions import Question, read_questions
from slotseg.evaluation.answers import compute_accuracies


def write_questions(path, pairs):
    entries = [
        {"image_filename": "a", "question": text, "answer": answer} for text, answer in pairs
    ]
    path.write_text(json.dumps({"questions": entries}))
    return path


def test_accuracy_distinguishes_booleans_from_counts(tmp_path):
    pairs = [("q", answer) for answer in (True, 1, 0, "Red ")]
    questions = read_questions(write_questions(tmp_path / "questions.json", pairs))
    assert questions[3] == Question("a", "q", "red")
    accuracies = compute_accuracies(questions, ["1", "1", "no", "red"])
    assert accuracies == {"count": 50, "attr": 100, "judge": 0, "overall": 50}


@pytest.mark.parametrize("pair", [("Why?", None), ("Why?", float("nan")), (" ", 1)])
def test_blank_questions_and_answers_are_rejected(tmp_path, pair):
    with pytest.raises(slotseg.SlotsegError, match="has the answer"):
        read_questions(write_questions(tmp_path / "questions.json", [pair]))
