"""The table of methods, and their recipes by name."""

import difflib
from pathlib import Path
from typing import Any

from slotseg.core.errors import SlotsegError
from slotseg.core.files import read_json
from slotseg.core.hardware import Hardware
from slotseg.methods.base import Method
from slotseg.methods.instance import slot_prior
from slotseg.methods.instance.method import InstanceMethod
from slotseg.methods.instance.model import SHIPPED_RUN
from slotseg.methods.segmenter import Segmenter
from slotseg.methods.slots.method import SlotsMethod
from slotseg.methods.video_prediction.method import VideoMethod
from slotseg.methods.vqa.method import VqaMethod
from slotseg.runs.migrations import migrate_recipe
from slotseg.runs.run import Run


class DefaultVideoMethod(VideoMethod):
    """The video method with the shipped segmenter, which that method itself may not import."""

    def load_default_segmenter(self) -> Segmenter:
        """Loads the shipped model on this method's hardware, to segment every frame of a clip."""
        return InstanceMethod.open(SHIPPED_RUN, self.hardware).load({"key_frame_interval": 1})


METHODS: dict[str, type[Method[Any]]] = {
    method.task: method for method in (InstanceMethod, SlotsMethod, VqaMethod, DefaultVideoMethod)
}
RECIPES = {name: build for method in METHODS.values() for name, build in method.recipes.items()}
RECIPES |= slot_prior.RECIPES


def get_method_class(settings: Any) -> type[Method[Any]]:
    """Returns the method that the "task" of nested `settings` names; by default, the slot method.

    Raises:
        SlotsegError: The task is unknown.
    """
    task = SlotsMethod.task
    if isinstance(settings, dict):
        task = settings.get("task", task)
    if str(task) not in METHODS:
        raise SlotsegError(
            f"The setting 'task' cannot be {task!r}. Use one of: {', '.join(METHODS)}."
        )
    return METHODS[task]


def open_method(run: Run, hardware: Hardware) -> Method[Any]:
    """Returns the method of the stored `run`, on `hardware`.

    Raises:
        SlotsegError: The directory is not a run, or it has no weights yet.
    """
    return get_method_class(run.read_settings()).open(run, hardware)


def load_recipe(name: str) -> Any:
    """Returns the config of a recipe.

    Args:
        name: A built-in recipe, or the path of a printed recipe or of a run's `config.json`.

    Raises:
        SlotsegError: There is no such recipe or file, or its settings are invalid.
    """
    if name in RECIPES:
        return RECIPES[name]()
    if Path(name).is_file():
        settings = migrate_recipe(read_json(Path(name)))
        return get_method_class(settings).config_type.parse(settings)
    matches = difflib.get_close_matches(name, RECIPES, n=1)
    hint = f"Did you mean {matches[0]!r}? " if matches else ""
    raise SlotsegError(
        f"{name!r} is neither a recipe nor a file. {hint}`slotseg recipes` lists them."
    )
