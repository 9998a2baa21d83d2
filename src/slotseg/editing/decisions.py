"""A user's decisions about whole classes. The page's review.js applies the same rules."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from slotseg.datasets.class_names import normalize_class_name


def to_percentage(confidence: float) -> int:
    """Returns `confidence` in whole percent, rounded down from its value in annotations.json."""
    return min(100, max(0, round(confidence * 10**6) // 10**4))


class Decisions(NamedTuple):
    """The decisions of a review. Classes are identified by `ClassModel.class_keys`.

    Attributes:
        min_percentage: Objects with a lower confidence, in percent, are excluded.
        names: The user's name for a class.
        merges: The class that a class is merged into. The target's name and dropped flag apply.
        dropped: The classes whose objects are excluded.
    """

    min_percentage: int
    names: Mapping[str, str]
    merges: Mapping[str, str]
    dropped: Collection[str]

    def find_root_key(self, key: str, class_keys: Collection[str]) -> str:
        """Follows the merges from `key`, and returns the last of `class_keys` that they reach."""
        visited_keys: list[str] = []
        while key not in visited_keys:
            visited_keys.append(key)
            if self.merges.get(key) not in class_keys:
                return key
            key = self.merges[key]
        # Two tabs can merge classes into each other.
        return min(visited_keys[visited_keys.index(key) :])

    def resolve_names(self, default_names: Mapping[str, str]) -> dict[str, str | None]:
        """Applies the merges, names and dropped flags.

        Args:
            default_names: The model's name for each class, by class key.

        Returns:
            The final name of each class, or None if it is dropped, by class key.

        Raises:
            SlotsegError: A name is not a valid class name.
        """
        final_names: dict[str, str | None] = {}
        for key in default_names:
            root_key = self.find_root_key(key, default_names)
            if root_key in self.dropped:
                final_names[key] = None
            else:
                name = self.names.get(root_key, default_names[root_key])
                final_names[key] = normalize_class_name(name, "the review")
        return final_names
