"""Validates and numbers the class names that users choose."""

import re
import unicodedata
from collections.abc import Iterable
from difflib import SequenceMatcher
from itertools import combinations

from slotseg.core.errors import SlotsegError, format_option
from slotseg.core.progress import log_message
from slotseg.io.listing import normalize_name

MAX_CLASSES = 200
UNNAMED_CLASS = "object"
_MAX_NAME_LENGTH = 100
_MIN_TYPO_SIMILARITY = 0.75


def normalize_class_name(name: object, location: object) -> str:
    """Returns `name` in NFC form, with runs of whitespace collapsed.

    Args:
        name: The name as read from a file.
        location: Where it was read, for error messages.

    Raises:
        SlotsegError: If the name is empty, too long or has control characters.
    """
    text = " ".join(unicodedata.normalize("NFC", "" if name is None else str(name)).split())
    if not text:
        raise SlotsegError(f"A class in {location} has no name. Give it one.")
    has_controls = any(unicodedata.category(character) in ("Cc", "Cs") for character in text)
    if has_controls or len(text) > _MAX_NAME_LENGTH:
        raise SlotsegError(
            f"The class {text[:_MAX_NAME_LENGTH]!r} in {location} has control characters, or over "
            f"{_MAX_NAME_LENGTH} characters. Rename it."
        )
    return text


class ClassNames(list[str]):
    """Class names ordered by id, from 1. Names that differ only in case are one class."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        super().__init__()
        self._ids: dict[str, int] = {}
        for name in names:
            self.get_or_add_id(name)

    def get_or_add_id(self, name: str) -> int:
        """Returns the id of `name`, which is the next free id if the name is new.

        Raises:
            SlotsegError: If that would exceed `MAX_CLASSES`.
        """
        key = normalize_name(name)
        if key not in self._ids:
            if len(self) == MAX_CLASSES:
                raise SlotsegError(f"There are over {MAX_CLASSES} classes. Merge or drop some.")
            self.append(name)
            self._ids[key] = len(self)
        return self._ids[key]

    def warn_about_similar_names(self) -> None:
        """Logs likely typos. Both names are kept, since "plate" and "slate" may be two classes."""
        for first, second in combinations(self, 2):
            if _is_likely_typo(first, second):
                log_message(
                    f"{first!r} and {second!r} are two classes. If one is misspelt, correct it "
                    f"and rerun with {format_option('overwrite', True)}."
                )


def _is_likely_typo(first: str, second: str) -> bool:
    if re.findall(r"\d+", first) != re.findall(r"\d+", second):
        return False
    letters = [re.sub(r"[\d\W_]", "", normalize_name(name)) for name in (first, second)]
    matcher = SequenceMatcher(None, letters[0], letters[1])
    matched_count = sum(block.size for block in matcher.get_matching_blocks())
    return max(map(len, letters)) - matched_count <= 1 and matcher.ratio() >= _MIN_TYPO_SIMILARITY
