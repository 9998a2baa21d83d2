"""Adds the generated pages to the documentation site: the README, and the two references."""

import re
from pathlib import Path
from typing import Any, get_args

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from pydantic.fields import FieldInfo
from pydantic_core import to_json

import slotseg
from slotseg.api.methods import METHODS, RECIPES
from slotseg.api.reference import describe_recipe
from slotseg.core.config import Config

_README = Path(__file__).parents[1] / "README.md"
_CONFIG_INTRODUCTION = """# Config reference

A config has the sections `model`, `inference` and `training`. `--set KEY=VALUE` may omit the
section, as in `train.steps`. The defaults below are those of the classes;
`slotseg recipes NAME --describe` prints the values of one recipe.
"""


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Returns `files` with the generated pages appended."""
    pages = {
        "index.md": re.sub(r"\]\(docs/", "](", _README.read_text("utf-8")),
        "api-reference.md": build_api_reference(),
        "config-reference.md": build_config_reference(),
    }
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Returns `markdown` with its links to the README redirected to the index page."""
    return markdown.replace("](../README.md", "](index.md")


def build_api_reference() -> str:
    """Returns a page with a mkdocstrings directive for each public name."""
    names = [name for name in sorted(dir(slotseg), key=str.lower) if not name.startswith("_")]
    names = list(dict.fromkeys([*names, "metrics"]))
    return "\n\n".join(["# API reference", *(f"::: slotseg.{name}" for name in names)])


def build_config_reference() -> str:
    """Returns a page with the recipes, and a table for each config class that they can contain."""
    lines = [_CONFIG_INTRODUCTION, "## Recipes\n", "| Name | Description |", "| --- | --- |"]
    lines += [f"| `{name}` | {describe_recipe(name)} |" for name in RECIPES]
    queue = [method.config_type for method in METHODS.values()]
    for config_class in queue:
        summary = (config_class.__doc__ or "").partition("\n")[0]
        lines += [f"\n## {config_class.__name__}\n\n{summary}\n"]
        lines += ["| Key | Default or type | Description |", "| --- | --- | --- |"]
        for name, field in config_class.model_fields.items():
            description = " ".join((field.description or "").split())
            lines.append(f"| `{name}` | {_format_default(field)} | {description} |")
            queue += [child for child in _find_configs(field.annotation) if child not in queue]
    return "\n".join(lines) + "\n"


def _find_configs(annotation: Any) -> list[type[Config]]:
    if isinstance(annotation, type) and issubclass(annotation, Config):
        return [annotation]
    return [child for argument in get_args(annotation) for child in _find_configs(argument)]


def _format_default(field: FieldInfo) -> str:
    if children := _find_configs(field.annotation):
        return " or ".join(f"[{child.__name__}](#{child.__name__.lower()})" for child in children)
    if field.is_required():
        return "Required"
    return f"`{to_json(field.get_default(call_default_factory=True)).decode()}`"
