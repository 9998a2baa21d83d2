"""The classes of an edited job: the model's, and those that only edited images have."""

from collections.abc import Mapping

from slotseg.core.errors import SlotsegError
from slotseg.datasets.class_names import ClassNames
from slotseg.editing.annotation import ObjectInfo
from slotseg.editing.decisions import to_percentage
from slotseg.editing.store import Edits
from slotseg.postprocess.classifier import get_class_key


class ClassTable:
    """Resolves the class keys of model results and of edits, which may be from an earlier model.

    Attributes:
        default_names: The name of each current class before any decision, by class key. Classes
            keep their order when the model changes.
        final_names: The name of each current class after the decisions, or None if it is dropped.
        export_names: The distinct final names. A name's export id is its position, from 1.
    """

    def __init__(self, model_names: Mapping[str, str], edits: Edits) -> None:
        """Combines the model's class names, by class key, with `edits`."""
        self._decisions = edits.decisions
        self._aliases: dict[str, str] = {}
        self.default_names: dict[str, str] = {}
        used_keys = {
            info.class_key for image in edits.images.values() for info in image.objects.values()
        }
        stored_names = {**edits.class_names, **model_names}
        for key, final_name in self._decisions.resolve_names(stored_names).items():
            if key not in model_names and key not in used_keys:
                continue
            root_key = self._decisions.find_root_key(key, stored_names)
            is_cluster = root_key != get_class_key(stored_names[root_key])
            if final_name and is_cluster and not {key, root_key} & model_names.keys():
                # A cluster of an earlier model lives on as the class with its final name.
                alias = self._aliases[key] = get_class_key(final_name)
                self.default_names.setdefault(alias, model_names.get(alias, final_name))
            else:
                self.default_names[key] = stored_names[key]
        self.final_names = self._decisions.resolve_names(self.default_names)
        self.export_names = ClassNames(filter(None, self.final_names.values()))

    def resolve_key(self, class_key: str) -> str:
        """Returns the key of the current class that the stored `class_key` refers to."""
        return self._aliases.get(class_key, class_key)

    def add_class(self, name: str) -> str:
        """Returns the key of the class whose final name is `name`, which is added if it is new.

        Raises:
            SlotsegError: There would be too many classes, or `name` is dropped or renamed.
        """
        new_key = get_class_key(name)
        for key, final_name in self.final_names.items():
            if final_name and get_class_key(final_name) == new_key:
                return self._decisions.find_root_key(key, self.default_names)
        default_names = {**self.default_names, new_key: name}
        if self._decisions.resolve_names(default_names)[new_key] != name:
            raise SlotsegError(f"The class {name!r} is dropped or renamed. Restore it on its card.")
        self.export_names.get_or_add_id(name)
        self.default_names[new_key] = self.final_names[new_key] = name
        return new_key

    def get_export_id(self, info: ObjectInfo) -> int | None:
        """Returns an object's class id in the exports, or None if the decisions exclude it."""
        name = self.final_names[self.resolve_key(info.class_key)]
        if name is None or to_percentage(info.confidence) < self._decisions.min_percentage:
            return None
        return self.export_names.get_or_add_id(name)

    def select_exported(self, objects: Mapping[int, ObjectInfo]) -> dict[int, int]:
        """Returns the export class id of each of `objects` that the decisions include, by id."""
        class_ids = {object_id: self.get_export_id(info) for object_id, info in objects.items()}
        return {object_id: class_id for object_id, class_id in class_ids.items() if class_id}
