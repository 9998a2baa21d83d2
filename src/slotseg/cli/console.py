"""Writes command results to standard output."""


def print_escaped(text: str) -> None:
    """Prints `text` with control characters escaped, since file names may contain them."""
    from slotseg.core.progress import escape_unprintable

    print(escape_unprintable(text))
