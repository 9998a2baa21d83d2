"""Questions about images, in Super-CLEVR's format."""

import re
import unicodedata
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from slotseg.core.errors import SlotsegError
from slotseg.core.files import read_json

QUESTION_TYPES = ("count", "attr", "judge")
_BOOLEAN_ANSWERS = {"true": "yes", "false": "no"}


class Question(NamedTuple):
    """A question about the image with the file name `image`, and its answer in lower case."""

    image: str
    text: str
    answer: str

    @property
    def question_type(self) -> str:
        """The element of `QUESTION_TYPES` that the answer implies."""
        if self.answer in _BOOLEAN_ANSWERS.values():
            return "judge"
        return "count" if self.answer.isdigit() else "attr"


def tokenize_text(text: str) -> list[str]:
    """Returns the words of `text` in lower case."""
    return re.findall(r"\w+", unicodedata.normalize("NFC", text).lower())


def read_questions(path: Path) -> list[Question]:
    """Reads a question file.

    Raises:
        SlotsegError: If an entry lacks `image_filename`, `question` or `answer`.
    """
    try:
        return list(map(_parse_question, read_json(path)["questions"]))
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise SlotsegError(
            f"{path} is not a question file ({type(error).__name__}: {error}). Each of its "
            "questions needs image_filename, question and answer."
        ) from None


def _parse_question(entry: dict[str, Any]) -> Question:
    text, answer = entry["question"].strip(), entry["answer"]
    if isinstance(answer, float) and answer.is_integer():
        answer = int(answer)
    if not tokenize_text(text) or not isinstance(answer, int | str):
        raise ValueError(f"the question {text!r} has the answer {answer!r}")
    # Answers become text because True == 1 in Python, which would merge "yes" with a count.
    answer_text = str(answer).strip().lower()
    image_name = PureWindowsPath(entry["image_filename"]).name
    return Question(image_name, text, _BOOLEAN_ANSWERS.get(answer_text, answer_text))
