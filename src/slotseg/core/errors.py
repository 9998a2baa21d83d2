"""Errors that users can act on, and the spelling of options inside messages."""

from collections.abc import Iterator
from contextlib import contextmanager


class SlotsegError(Exception):
    """An error whose message names the cause and the remedy; the command prints no traceback."""


class UnreadableError(SlotsegError):
    """One input file is corrupt or exceeds a limit. Jobs over many files skip it.

    Attributes:
        name: The name of the input.
        cause: The reason, as a clause without a full stop.
    """

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"{name} cannot be read: {cause}.")
        self.name = name
        self.cause = cause

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return UnreadableError, (self.name, self.cause)


class TooShortError(UnreadableError):
    """A clip has fewer frames than the model needs."""

    def __init__(self, name: str, frame_count: int, min_frame_count: int) -> None:
        self.name = name
        self.cause = f"it has {frame_count} of the {min_frame_count} frames needed"
        SlotsegError.__init__(self, f"{name} is too short: {self.cause}. Give a longer clip.")


class MessageStyle:
    """Spells options as a Python caller passes them. The command line has its own subclass."""

    def format_option(self, name: str, value: object) -> str:
        """Spells the argument `name`, with `value` unless that is None."""
        return f"`{name}`" if value is None else f"{name}={value!r}"

    def format_setting(self, key: str, value: object) -> str:
        """Spells the override of the dotted `key` with `value`."""
        return f"settings={{{key!r}: {value!r}}}"

    def format_command(self, name: str) -> str:
        """Spells the public function `name`."""
        return f"`slotseg.{name}`"


# Not a context variable, because worker threads build messages too.
_message_styles = [MessageStyle()]


@contextmanager
def use_message_style(style: MessageStyle) -> Iterator[None]:
    """Spells the options in all messages that are built inside the block in `style`."""
    _message_styles.append(style)
    try:
        yield
    finally:
        _message_styles.pop()


def format_option(name: str, value: object = None) -> str:
    """Spells an option for a message, as a Python argument or as a command-line flag.

    The style is that of the current call, so the result must not be computed at import time.

    Args:
        name: The name of the argument in the public Python API, such as "overwrite".
        value: The value to show with it. With None, only the name is shown.
    """
    return _message_styles[-1].format_option(name, value)


def format_setting(key: str, value: object) -> str:
    """Spells a config override for a message, in the style of the current call.

    Args:
        key: A dotted config key, such as "train.steps".
        value: The value, or a placeholder such as "FILE".
    """
    return _message_styles[-1].format_setting(key, value)


def format_command(name: str) -> str:
    """Spells the public function or subcommand `name` in the style of the current call."""
    return _message_styles[-1].format_command(name)


def summarize_exception(error: BaseException) -> str:
    """Returns the type and the first message line of the exception that started `error`'s chain."""
    while error.__cause__ is not None:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
