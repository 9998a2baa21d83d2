"""Matches the paths that one machine recorded with the files of another."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from slotseg.io.listing import normalize_name


class SuffixIndex[Value]:
    """Looks up values by the longest common suffix of their paths, ignoring case.

    Args:
        entries: Pairs of path components and a value.
    """

    def __init__(self, entries: Iterable[tuple[Sequence[str], Value]]) -> None:
        self._values: dict[tuple[str, ...], list[Value]] = defaultdict(list)
        for parts, value in entries:
            key = tuple(map(normalize_name, parts))
            for start in range(len(key)):
                self._values[key[start:]].append(value)

    def find_longest_matches(self, parts: Sequence[str]) -> tuple[list[Value], int]:
        """Returns the values whose paths share the most final components with `parts`.

        Returns:
            The values and that component count. They are empty and 0 if no file name matches.
        """
        key = tuple(map(normalize_name, parts))
        for start in range(len(key)):
            if values := self._values.get(key[start:]):
                return values, len(key) - start
        return [], 0
