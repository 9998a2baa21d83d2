"""The split rules, shared by every layout of images and clips.

A data set is a mapping from split names to functions that load each split's items. A *group* is
the set of items that must stay in one split, such as the frames of a clip.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import NamedTuple

from slotseg.core.errors import SlotsegError, format_option

UNNAMED_SPLIT = "all"
_HOLDOUT_DIVISOR = 10
_ROLE_PATTERNS = {
    "train": r"train(ing|val|aug)?",
    "val": r"(mini|e|train)?val(id|idation|uation)?",
    "test": r"test(ing)?",
}

type SplitLoaders[Item] = Mapping[str, Callable[[], list[Item]]]


class NoSuchSplitError(SlotsegError):
    """The requested split matches no split of the data set, or more than one."""


class Split[Item](NamedTuple):
    """Items drawn from the declared split `name`."""

    name: str
    items: list[Item]


def parse_split_roles(name: str) -> set[str]:
    """Returns the roles among "train", "val" and "test" that the words of `name` denote.

    For example, "Validation" and "val2017" give {"val"}, and "festival" gives an empty set.
    """
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    return {
        role
        for role, pattern in _ROLE_PATTERNS.items()
        if any(re.fullmatch(f"({pattern})(set|data)?", word) for word in words)
    }


def select_split(available: Collection[str], split: str | None, root: object) -> str:
    """Resolves a requested split to one of the declared names.

    Args:
        available: The declared split names.
        split: A name, part of one, or a role. None selects the validation split, else the test
            split, else the only split.
        root: The data set's path, for the error message.

    Raises:
        NoSuchSplitError: If `split` matches no name or several.
    """
    for query in [split] if split else ["val", "test", ""]:
        matches = _match_split_names(available, query)
        if len(matches) == 1:
            return matches[0]
        if matches:
            break
    problem = f"has no single split named {split!r}" if split else "has no single validation split"
    raise NoSuchSplitError(
        f"{root} {problem}. Choose one split with {format_option('split')}: {', '.join(available)}."
    )


def partition_splits[Item](
    splits: SplitLoaders[Item], get_group: Callable[[Item], Hashable], root: object
) -> tuple[Split[Item], Split[Item]]:
    """Decides which items are trained on and which validate. No group is in both.

    Groups that both declared splits list are removed from training. If that leaves nothing, or if
    there is only one split, the last tenth of the groups validates.

    Args:
        splits: The declared splits.
        get_group: Returns the key that the items of one group share.
        root: The data set's path, for error messages.

    Returns:
        The training items and the validation items. The latter are empty if no validation split
        can be loaded, since training does not need one.

    Raises:
        NoSuchSplitError: If there are several splits and no single one is for training.
    """
    if len(splits) == 1:
        (name,) = splits
        return _hold_out_last_tenth(Split(name, splits[name]()), get_group)
    training_name = select_split(splits, "train", root)
    training_items = splits[training_name]()
    validation = Split[Item](training_name, [])
    with suppress(SlotsegError):
        validation_name = select_split(splits, None, root)
        validation = Split(validation_name, splits[validation_name]())
    validation_groups = set(map(get_group, validation.items))
    remaining = [item for item in training_items if get_group(item) not in validation_groups]
    if training_items and not remaining:
        return _hold_out_last_tenth(validation, get_group)
    return Split(training_name, remaining), validation


def load_split[Item](
    splits: SplitLoaders[Item],
    split: str | None,
    get_group: Callable[[Item], Hashable],
    root: object,
) -> Split[Item]:
    """Loads the declared split that `split` selects, as `select_split` resolves it.

    A data set with one split also answers to "train" and "val", with the two parts that
    `partition_splits` makes of it.

    Raises:
        NoSuchSplitError: If `split` matches no split or several.
    """
    try:
        name = select_split(splits, split, root)
    except NoSuchSplitError:
        roles = parse_split_roles(split or "")
        if len(splits) != 1 or roles not in ({"train"}, {"val"}):
            raise
        training, validation = partition_splits(splits, get_group, root)
        return training if roles == {"train"} else validation
    return Split(name, splits[name]())


def group_by_split_directory[Item](
    items: Iterable[Item], get_relative_path: Callable[[Item], PurePath]
) -> dict[str, list[Item]]:
    """Groups items by the outermost directory of their path that is named like a split.

    Directories of one role, such as Train001 and Train002, form one split. Items outside any such
    directory join the training split.

    Returns:
        The items of each split. If no directory is named like a split, the only key is
        `UNNAMED_SPLIT`.
    """
    items_by_role: dict[str, list[Item]] = defaultdict(list)
    directories_by_role: dict[str, set[str]] = defaultdict(set)
    for item in items:
        directories = get_relative_path(item).parent.parts
        directory = next(filter(parse_split_roles, directories), None)
        role = "-".join(sorted(parse_split_roles(directory))) if directory else "train"
        items_by_role[role].append(item)
        if directory:
            directories_by_role[role].add(directory)
    if not directories_by_role:
        return {UNNAMED_SPLIT: items_by_role["train"]}
    groups = {}
    for role, role_items in items_by_role.items():
        names = directories_by_role[role]
        groups[names.pop() if len(names) == 1 else role] = role_items
    return groups


def _match_split_names(available: Collection[str], query: str) -> list[str]:
    if exact := [name for name in available if name.casefold() == query.casefold()]:
        return exact
    roles = parse_split_roles(query) if query.isalpha() else set()
    if not roles:
        return [name for name in available if query.casefold() in name.casefold()]
    matches = [name for name in available if parse_split_roles(name) == roles]
    if not matches and roles == {"train"} and len(available) > 1:
        return [name for name in available if "train" in parse_split_roles(name)]
    return matches


def _hold_out_last_tenth[Item](
    split: Split[Item], get_group: Callable[[Item], Hashable]
) -> tuple[Split[Item], Split[Item]]:
    groups = list(dict.fromkeys(map(get_group, split.items)))
    held_out = set(groups[len(groups) - len(groups) // _HOLDOUT_DIVISOR :])
    training = [item for item in split.items if get_group(item) not in held_out]
    validation = [item for item in split.items if get_group(item) in held_out]
    return Split(split.name, training), Split(split.name, validation)
