"""Question answering on frozen slots."""

import json

import pytest
import torch

import slotseg
from slotseg.api.methods import load_recipe
from slotseg.datasets.questions import Question, read_questions
from slotseg.evaluation.answers import compute_accuracies
from slotseg.methods.vqa.aloe import MAX_TOKENS, Aloe, AloeConfig
from slotseg.methods.vqa.dataset import Vocabulary
from tests.helpers.settings import build_toy_settings

VOCABULARY = Vocabulary(words=["any", "colour", "ducks"], answers=["no", "yes"])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return slotseg.scenes(tmp_path_factory.mktemp("data"), count=30, size=32)


@pytest.fixture(scope="module")
def vqa_run(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    settings = build_toy_settings("scenes/bo-qsa")
    slotseg.train(
        "scenes/bo-qsa", data / "images/000000.png", directory / "slots", settings=settings
    )
    slotseg.train(
        "scenes/vqa",
        data,
        directory / "vqa",
        steps=30,
        slots_from=directory / "slots",
        settings={"model.width": 32, "train.batch_size": 32},
    )
    return directory / "vqa"


@pytest.mark.slow
def test_ask_agrees_with_eval(run_command, vqa_run, data):
    questions = read_questions(data / "questions.json")
    questions = [question for question in questions if question.image >= "000027.png"]
    answers = [
        slotseg.ask(vqa_run, data / "images" / question.image, question.text)
        for question in questions
    ]
    scores = json.loads(run_command("eval", vqa_run, data, "--json")[1])
    assert scores["accuracy"] == compute_accuracies(questions, answers)
    assert scores["questions"] == len(questions)
    assert set(scores["question_only"]) == {"count", "attr", "judge", "overall"}


@pytest.mark.slow
def test_ask_rejects_unknown_words_and_several_images(vqa_run, data):
    with pytest.raises(slotseg.SlotsegError, match="Did you mean 'colour'"):
        slotseg.ask(vqa_run, data / "images/000000.png", "What color is the duck?")
    with pytest.raises(slotseg.SlotsegError, match="holds 30 images"):
        slotseg.ask(vqa_run, data / "images", "Are there any ducks?")


def test_encoding_pads_short_questions_and_unknown_words():
    questions = [Question("", text, "") for text in ("Any red ducks?", "Colour?")]
    assert VOCABULARY.encode_questions(questions).tolist() == [[1, 0, 3], [2, 0, 0]]


def test_empty_and_overlong_questions_are_rejected():
    with pytest.raises(slotseg.SlotsegError, match="has no words"):
        VOCABULARY.require_known_words("?")
    with pytest.raises(slotseg.SlotsegError, match="81 words, and the limit is 80"):
        VOCABULARY.encode_questions([Question("", "any " * (MAX_TOKENS + 1), "")])


def test_logits_are_invariant_to_slot_order_and_padding():
    torch.manual_seed(0)
    model = Aloe(AloeConfig(width=32, layers=1), word_count=3, answer_count=2, slot_dim=4).eval()
    slots = torch.randn(1, 5, 4)
    logits = model(torch.tensor([[1, 3]]), slots)
    torch.testing.assert_close(model(torch.tensor([[1, 3, 0, 0]]), slots.flip(1)), logits)
    assert not torch.allclose(model(torch.tensor([[3, 1]]), slots), logits)
    assert not torch.allclose(model(torch.tensor([[1, 3]]), -slots), logits)


def test_overrides_reach_the_intended_schedule():
    config = load_recipe("scenes/vqa").apply_overrides({"train.steps": 10, "slots.train.steps": 7})
    assert config.training.train.steps == 10
    assert config.training.baseline_train.steps == 4
    assert config.model.slots.training.train.steps == 7
