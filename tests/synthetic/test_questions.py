"""Generated questions, checked by parsing their text."""

import numpy as np
import pytest

from slotseg.datasets.questions import tokenize_text
from slotseg.synthetic.scenes.layout import sample_objects
from slotseg.synthetic.scenes.questions import generate_questions

TEMPLATE_WORDS = set("how many are there any what is the size colour material kind".split())


def parse_attributes(question):
    """Returns the attribute values that `question` selects objects by."""
    words = set(tokenize_text(question)) - TEMPLATE_WORDS
    singulars = {"cactus" if word.startswith("cact") else word.removesuffix("s") for word in words}
    return singulars - {"object"}


def test_answers_follow_from_the_objects_and_judgements_are_balanced():
    judgements = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        objects = sample_objects(rng)
        for question, answer in generate_questions(objects, rng):
            matches = [item for item in objects if parse_attributes(question) <= set(item)]
            if question.startswith("What"):
                assert [getattr(item, question.split()[1]) for item in matches] == [answer]
            elif question.startswith("How many"):
                assert answer == len(matches)
            else:
                assert answer is bool(matches)
                judgements.append(answer)
    assert np.mean(judgements) == pytest.approx(0.5, abs=0.05)
