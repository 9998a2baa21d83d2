"""How messages of the lower layers spell options on the command line."""

import json

from slotseg.core.errors import MessageStyle

# Flags whose names differ from those of their Python arguments.
_FLAG_NAMES = {"settings": "set", "loggers": "logger", "examples": "example"}


class CommandLineStyle(MessageStyle):
    """Spells options as flags."""

    def format_option(self, name: str, value: object) -> str:
        """Spells the flag of the argument `name`; False selects its `--no-` form."""
        flag_name = _FLAG_NAMES.get(name, name).replace("_", "-")
        if value is None or value is True:
            return f"--{flag_name}"
        if value is False:
            return f"--no-{flag_name}"
        return f"--{flag_name} {value}"

    def format_setting(self, key: str, value: object) -> str:
        """Spells the `--set` flag that overrides `key` with `value`."""
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        return f"--set {key}={text}"

    def format_command(self, name: str) -> str:
        """Spells the subcommand `name`."""
        return f"`slotseg {name}`"


COMMAND_LINE_STYLE = CommandLineStyle()
