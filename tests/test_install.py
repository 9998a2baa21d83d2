"""The built wheel and the declared dependencies."""

import ast
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from itertools import chain
from operator import attrgetter

import pytest
import torch
from packaging.requirements import Requirement

import slotseg
from tests.helpers.paths import REPOSITORY_ROOT


@pytest.mark.slow
def test_the_wheel_is_complete_and_segments_offline(scenes, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", "-d", tmp_path]
    subprocess.run(build, cwd=REPOSITORY_ROOT, check=True)
    (wheel,), site = tmp_path.glob("*.whl"), tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    assert (site / "slotseg/py.typed").is_file()
    (expected,) = slotseg.segment(scenes / "images/000000.png")
    code = (
        "import sys, slotseg; (result,) = slotseg.segment(sys.argv[1], 'out'); "
        "print(slotseg.__file__, len(result.objects))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", code, scenes / "images/000000.png"],
        cwd=tmp_path,
        env=os.environ
        | {
            "PYTHONPATH": os.pathsep.join([str(site), *sys.path]),
            "HF_HUB_OFFLINE": "1",
        },
        text=True,
    )
    assert output == f"{site / 'slotseg/__init__.py'} {len(expected.objects)}\n"
    assert (tmp_path / "out/report.html").is_file()


def test_the_dependencies_match_the_imports():
    imported = set()
    for file in (REPOSITORY_ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                name = getattr(node, "module", None) or node.names[0].name
                imported.add(name.partition(".")[0])
    requirements = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"][
        "dependencies"
    ]
    modules = packages_distributions()
    required = {
        modules[name][0].lower().replace("_", "-")
        for name in imported - {"slotseg", *sys.stdlib_module_names}
    }
    assert required == {re.split("[><=]", line)[0] for line in requirements}


def test_every_private_torch_name_in_the_source_exists():
    source = "".join(file.read_text("utf-8") for file in (REPOSITORY_ROOT / "src").rglob("*.py"))
    names = set(re.findall(r"\btorch\.(?:ops\.[\w.]+|(?:\w+\.)*_[\w.]+)", source))
    assert "torch.ops.mkldnn._linear_pointwise" in names
    assert all(attrgetter(name.removeprefix("torch."))(torch) for name in names)


def test_the_constraints_pin_every_direct_dependency():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    requirements = chain(project["dependencies"], *project["optional-dependencies"].values())
    pins = [
        Requirement(line) for line in (REPOSITORY_ROOT / "constraints.txt").read_text().splitlines()
    ]
    versions = {pin.name: next(iter(pin.specifier)).version for pin in pins}
    for requirement in map(Requirement, requirements):
        if requirement.name != "slotseg":
            assert versions[requirement.name] in requirement.specifier


def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(slotseg.SlotsegError, match=r'pip install "slotseg\[onnx\]"'):
        slotseg.export("shipped", tmp_path / "model.onnx")
