"""The packaged models. Each subdirectory with a `card.json` is a run, named by that directory."""

from pathlib import Path
from typing import NamedTuple

from slotseg.core.files import read_json

DEFAULT_MODEL = "shipped"
PRETRAINED_DIRECTORY = Path(__file__).parent
_CARD_FILE = "card.json"


class ModelCard(NamedTuple):
    """The description of a packaged model.

    Attributes:
        name: The name that every command and function accepts in place of a run directory.
        task: The method's task.
        description: What the model is for.
        training_data: What it was trained on.
        score: Its headline result, with the data that it was measured on.
    """

    name: str
    task: str
    description: str
    training_data: str
    score: str


def list_models() -> list[ModelCard]:
    """Returns the card of each packaged model, in alphabetical order."""
    cards = []
    for path in sorted(PRETRAINED_DIRECTORY.glob(f"*/{_CARD_FILE}")):
        fields = read_json(path) | {"name": path.parent.name}
        cards.append(ModelCard(*(fields[name] for name in ModelCard._fields)))
    return cards


def is_packaged(run_directory: Path) -> bool:
    """Returns whether `run_directory` is the directory of a packaged model."""
    return run_directory.parent == PRETRAINED_DIRECTORY


def format_run_name(run_directory: Path) -> str:
    """Returns how a user refers to a run: by name if it is packaged, and otherwise by its path."""
    return run_directory.name if is_packaged(run_directory) else str(run_directory)
