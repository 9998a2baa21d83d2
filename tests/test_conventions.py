"""Design rules that no linter checks."""

import ast
import re
from importlib import import_module

import pytest
import typer

from slotseg.api.methods import RECIPES, load_recipe
from slotseg.cli.application import app
from slotseg.core.config import SECTIONS, Config
from tests.helpers.paths import REPOSITORY_ROOT

PACKAGE = REPOSITORY_ROOT / "src/slotseg"
SOURCE_FILES = sorted(path for path in PACKAGE.rglob("*.py") if path.name != "__main__.py")
# The variables that carry a user's or a recipe's overrides below api/.
OVERRIDE_VARIABLES = {"settings", "options.settings", "overrides", "early_rounds"}


def iterate_subclasses(base):
    for subclass in base.__subclasses__():
        yield subclass
        yield from iterate_subclasses(subclass)


def iterate_nodes(node_type, is_exempt):
    """Yields (location, node) for the source files whose relative path is not exempt."""
    for path in SOURCE_FILES:
        relative_path = path.relative_to(PACKAGE)
        if not is_exempt(relative_path):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, node_type):
                    yield f"{relative_path}:{node.lineno}", node


def test_every_config_field_has_a_description():
    for path in SOURCE_FILES:
        if "Config" in path.read_text("utf-8"):
            parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
            import_module(".".join(parts).removesuffix(".__init__"))
    descriptions = {
        f"{config_class.__name__}.{name}": field.description
        for config_class in iterate_subclasses(Config)
        if config_class.__module__.startswith("slotseg.")
        for name, field in config_class.model_fields.items()
    }
    assert len(descriptions) > 200
    assert [name for name, description in descriptions.items() if not description] == []


@pytest.mark.parametrize("name", ["adapt", "quick", "quick-video", "scenes/vqa"])
def test_a_method_config_has_exactly_the_three_sections(name):
    assert set(type(load_recipe(name)).model_fields) == {"task", *SECTIONS}


def test_every_recipe_is_described(run_command):
    rows = [line.split(maxsplit=1) for line in run_command("recipes")[1].splitlines()]
    descriptions = {row[0]: row[1] for row in rows if len(row) == 2}
    assert set(RECIPES) <= set(descriptions)
    assert len({descriptions[name] for name in RECIPES}) == len(RECIPES)


def test_only_the_command_line_names_a_flag():
    flags = {
        flag
        for command in typer.main.get_command(app).commands.values()
        for parameter in command.params
        for flag in (*parameter.opts, *parameter.secondary_opts)
        if flag.startswith("--")
    }
    assert {"--out", "--set", "--no-track"} <= flags
    violations = [
        location
        for location, node in iterate_nodes(ast.Constant, lambda path: path.parts[0] == "cli")
        if isinstance(node.value, str) and flags & set(re.findall(r"--[\w-]+", node.value))
    ]
    assert violations == []


def test_only_recipes_and_user_input_apply_dotted_overrides():
    def is_exempt(path):
        defines_recipes = "\nRECIPES" in (PACKAGE / path).read_text("utf-8")
        return defines_recipes or path.name == "recipes.py" or path.parts[0] in ("api", "cli")

    violations = [
        location
        for location, call in iterate_nodes(ast.Call, is_exempt)
        if getattr(call.func, "attr", None) == "apply_overrides"
        and ast.unparse(call.args[0]).partition("[")[0] not in OVERRIDE_VARIABLES
    ]
    assert violations == []
