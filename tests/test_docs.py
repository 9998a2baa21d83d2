"""The links, commands and programs in the README and the manual."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
import typer
from PIL import Image

import slotseg
from slotseg import cli
from slotseg.api.methods import RECIPES
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.settings import build_toy_settings
from tests.helpers.toy_scenes import generate_scenes, write_examples

PAGES = [*sorted(REPOSITORY_ROOT.glob("*.md")), *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def iterate_commands(page):
    for line in "".join(find_code_blocks(page, "sh")).splitlines():
        if line.startswith("slotseg "):
            yield shlex.split(line, comments=True)[1:]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_commands_exist(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in list_anchors(target)), (name, anchor)
    commands = typer.main.get_command(cli.app).commands
    for name, *arguments in iterate_commands(page):
        assert commands[name].make_context(name, arguments).args == []


def test_help_has_an_example_that_parses(run_command):
    for name, parser in typer.main.get_command(cli.app).commands.items():
        status, output, _ = run_command(name, "-h")
        program, example_command, *arguments = shlex.split(output.partition("Example:")[2])
        assert (status, program, example_command) == (0, "slotseg", name)
        assert parser.make_context(name, arguments).args == []


def test_the_version_is_the_same_everywhere(run_command):
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    assert run_command("--version") == (0, f"slotseg {project['version']}\n", "")
    assert f"\nversion: {project['version']}\n" in (REPOSITORY_ROOT / "CITATION.cff").read_text()


@pytest.fixture
def example_directory(scenes, clips, tmp_path, monkeypatch):
    """Changes into a directory with the inputs that the docs name, and shrinks their recipes."""
    for name in "adapt", "quick-video", "scenes/bo-qsa":
        toy_config = RECIPES[name]().apply_overrides(
            build_toy_settings(name) | ({"quality": "fast"} if name == "adapt" else {})
        )
        monkeypatch.setitem(RECIPES, name, lambda toy_config=toy_config: toy_config)
    monkeypatch.chdir(tmp_path)
    for name in "photos", "more-photos", "frames":
        shutil.copytree(scenes / "images", name, ignore=shutil.ignore_patterns("*[2-9].png"))
    shutil.copytree(clips / "videos", "clips")
    shutil.copy("clips/000000.mp4", "street.mp4")
    slotseg.scenes("other-clips", count=1, size=32, frames=4, seed=1)
    Image.open("photos/000000.png").save("photo.jpg")


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/segmentation.md", "docs/video-prediction.md"])
def test_commands_run_in_sequence(page, example_directory, run_command):
    commands = list(iterate_commands(REPOSITORY_ROOT / page))
    assert len(commands) > 2
    for arguments in commands:
        status, _, errors = run_command(*arguments)
        assert status == 0, errors
        for option in {"--out", "--plot"}.intersection(arguments):
            assert Path(arguments[arguments.index(option) + 1]).exists()


@pytest.mark.slow
def test_python_snippets_run(example_directory):
    namespace = {}
    write_examples(Path("examples"), generate_scenes(["car"], 1), {"car": "car"})
    for page in (
        "README",
        "docs/outputs",
        "docs/python",
        "docs/video-prediction",
        "docs/tracking",
        "docs/finetuning",
        "docs/data",
    ):
        exec("".join(find_code_blocks(REPOSITORY_ROOT / f"{page}.md", "python")), namespace)
        if page == "docs/python":
            assert namespace["result"].labels.shape == (128, 128)
            assert namespace["results"][0].labels.shape == (128, 128)
    assert namespace["future"].shape == (1, 2, 32, 32, 3)
    assert namespace["slots"].attention.shape == (2, 7, 14, 14)
