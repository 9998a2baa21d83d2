"""Imports of optional dependencies."""

from importlib import import_module
from typing import Any

from slotseg.core.errors import SlotsegError


def import_extra(module_name: str, extra: str) -> Any:
    """Imports and returns a module that only an optional feature needs.

    Args:
        module_name: The dotted name of the module.
        extra: The name of the package extra that installs it.

    Raises:
        SlotsegError: The module is not installed.
    """
    try:
        return import_module(module_name)
    except ImportError:
        package_name = module_name.partition(".")[0]
        raise SlotsegError(
            f'This needs {package_name}. Run: pip install "slotseg[{extra}]"'
        ) from None
