"""Rules that hold for every package."""

import ast
import configparser
import importlib
import re
import tomllib
from pathlib import Path

import pytest

from treadle._plugins.checks import arguments_of
from treadle._plugins.specs import CORE

ROOT = Path(__file__).parents[1]
PACKAGES = sorted(path.parent for path in ROOT.glob("packages/*/pyproject.toml"))
each_package = pytest.mark.parametrize("package", PACKAGES, ids=lambda path: path.name)


def module_of(package):
    (marker,) = package.glob("src/*/py.typed")
    return marker.parent.name


def project_of(package):
    return tomllib.loads((package / "pyproject.toml").read_text())["project"]


@each_package
def test_only_public_names_are_imported_from_other_packages(package):
    private = []
    for path in package.glob("src/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if not isinstance(node, ast.ImportFrom | ast.Import):
                continue
            for alias in node.names:
                source = getattr(node, "module", None) or alias.name
                if source.startswith("treadle") and source.split(".")[0] != module_of(package):
                    public = "._" not in source and (
                        isinstance(node, ast.Import)
                        or alias.name in importlib.import_module(source).__all__
                    )
                    private += [] if public else [f"{path.name}: {source}, {alias.name}"]
    assert not private


@each_package
def test_a_package_is_whole_and_takes_its_siblings_of_one_minor_version(package):
    project = project_of(package)
    assert (package / "README.md").is_file() and list(package.glob("tests/test_*.py"))
    assert (package / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    assert project["requires-python"] == ">=3.11"
    extras = project.get("optional-dependencies", {}).values()
    for need in [*project["dependencies"], *(need for extra in extras for need in extra)]:
        if need.startswith("treadle") and not need.startswith(f"{project['name']}["):
            assert need.endswith(">=0.1,<0.2")


def test_the_core_needs_numpy_and_pluggy_alone():
    needs = project_of(ROOT / "packages/core")["dependencies"]
    assert [need.split(">")[0] for need in needs] == ["numpy", "pluggy"]


def test_tox_installs_local_paths_afresh_each_time():
    tox = configparser.ConfigParser(interpolation=None)
    tox.read(ROOT / "tox.ini")
    assert "packages/{env_name}" in tox["testenv"]["commands_pre"]
    assert not [name for name in tox if re.search("packages|-r", tox[name].get("deps", ""))]


def test_ci_runs_the_readmes_test_line():
    assert (ROOT / ".ci/run").read_text().splitlines()[-1] in (ROOT / "README.md").read_text()


def test_ci_runs_the_tests_that_need_root_too():
    assert "tox -e cluster" in (ROOT / ".ci/run").read_text()


def test_the_hook_reference_matches_the_specs():
    headings = re.findall(r"(?m)^### `(.+)`$", (ROOT / "docs/reference/hooks.md").read_text())
    specs = [f"{name}({', '.join(arguments_of(spec))})" for name, spec in CORE.items()]
    assert headings[: len(specs)] == specs
