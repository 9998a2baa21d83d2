"""Questions about a scene: counts, attributes and judgements."""

from collections.abc import Sequence

import numpy as np

from slotseg.synthetic.scenes.catalogue import CATEGORY_PARTS, COLOURS
from slotseg.synthetic.scenes.layout import MATERIALS, RADII, SceneObject

QuestionAnswer = tuple[str, bool | int | str]
Description = dict[str, str]
"""Attribute values that select objects."""

_ATTRIBUTE_VALUES: dict[str, Sequence[str]] = {
    "size": list(RADII),
    "colour": list(COLOURS),
    "material": MATERIALS,
    "kind": list(CATEGORY_PARTS),
}
_PLURALS = {"cactus": "cacti"}
_QUESTIONS_PER_TYPE = 4
_MAX_ATTEMPTS = 100


def generate_questions(
    objects: list[SceneObject], rng: np.random.Generator
) -> list[QuestionAnswer]:
    """Generates up to four distinct questions of each type: count, attribute and judgement.

    Args:
        objects: The objects of one scene.
        rng: The random generator.

    Returns:
        (question, answer) pairs. Judgements are balanced between true and false.
    """
    questions: dict[str, bool | int | str] = {}
    for generate in (
        _generate_count_question,
        _generate_attribute_question,
        _generate_judgement_question,
    ):
        target_count = len(questions) + _QUESTIONS_PER_TYPE
        for _ in range(_MAX_ATTEMPTS):
            if len(questions) < target_count:
                questions.update(generate(objects, rng, len(questions) % 2 == 0))
    return list(questions.items())


def _generate_count_question(
    objects: list[SceneObject], rng: np.random.Generator, is_present: bool
) -> list[QuestionAnswer]:
    description = _sample_description(objects, rng, is_present)
    question = f"How many {_format_noun_phrase(description, is_plural=True)} are there?"
    return [(question, len(_filter_objects(objects, description)))]


def _generate_attribute_question(
    objects: list[SceneObject], rng: np.random.Generator, _: bool
) -> list[QuestionAnswer]:
    description = _sample_description(objects, rng, is_present=True)
    matches = _filter_objects(objects, description)
    attribute = str(rng.choice([name for name in _ATTRIBUTE_VALUES if name not in description]))
    question = f"What {attribute} is the {_format_noun_phrase(description, is_plural=False)}?"
    return [(question, getattr(matches[0], attribute))] if len(matches) == 1 else []


def _generate_judgement_question(
    objects: list[SceneObject], rng: np.random.Generator, answer: bool
) -> list[QuestionAnswer]:
    description = _sample_description(objects, rng, answer)
    question = f"Are there any {_format_noun_phrase(description, is_plural=True)}?"
    return [(question, answer)] if bool(_filter_objects(objects, description)) == answer else []


def _sample_description(
    objects: list[SceneObject], rng: np.random.Generator, is_present: bool
) -> Description:
    """Samples one or two attributes, from a scene object if `is_present`, else uniformly."""
    names = rng.choice(
        list(_ATTRIBUTE_VALUES), rng.integers(1, 3), replace=False, p=[0.15, 0.4, 0.05, 0.4]
    )
    item = objects[rng.integers(len(objects))]
    return {
        name: getattr(item, name) if is_present else str(rng.choice(values))
        for name, values in _ATTRIBUTE_VALUES.items()
        if name in names
    }


def _filter_objects(objects: list[SceneObject], description: Description) -> list[SceneObject]:
    return [
        item
        for item in objects
        if all(getattr(item, name) == value for name, value in description.items())
    ]


def _format_noun_phrase(description: Description, is_plural: bool) -> str:
    kind = description.get("kind", "object")
    adjectives = [value for name, value in description.items() if name != "kind"]
    return " ".join([*adjectives, _PLURALS.get(kind, f"{kind}s") if is_plural else kind])
