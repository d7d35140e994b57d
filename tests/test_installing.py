"""Real wheels and git URLs, installed in clean environments outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROJECTS = {
    path.parent.name: tomllib.loads(path.read_text())["project"]
    for path in sorted(ROOT.glob("packages/*/pyproject.toml"))
}
FOLDERS = {project["name"]: folder for folder, project in PROJECTS.items()}
#: A model package that leaves the engine to an extra can do nothing without one.
INSTALLS = [
    *((folder, ("numpy",) if folder in ("model-dag", "model-loom") else ()) for folder in PROJECTS),
    ("ext-monitoring", ("plot", "tensorboard")),
]
#: mpi4py loads an MPI library, which is the user's to choose.
SYSTEM = {"ext-mpi": ["mpich"]}


def run(*command, cwd, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "GIT_"))}
    environment["UV_CONSTRAINT"] = (ROOT / "requirements/constraints.txt").as_uri()
    environment["PIP_COMPILE"] = "0"
    if links := environment.get("PIP_FIND_LINKS"):  # where PyTorch's CPU build may be
        environment["UV_FIND_LINKS"] = ",".join(links.split())
    done = subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def uv(*arguments, cwd):
    return run(sys.executable, "-m", "uv", *arguments, cwd=cwd)


class Environment:
    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "venv/bin"
        uv("venv", "--no-project", "--python", sys.executable, "venv", cwd=folder)

    def pip(self, command, *arguments):
        return uv("pip", command, "--python", self.bin / "python", *arguments, cwd=self.folder)

    def origins(self):
        """The URL that each of Treadle's packages came from. One from an index has none."""
        return {
            info.name.split("-")[0].replace("_", "-"): json.loads(
                (info / "direct_url.json").read_text()
            )["url"]
            for info in self.folder.glob("venv/lib/*/site-packages/treadle*.dist-info")
        }


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The work tree's packages, committed to a repository of their own."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "packages", folder / "packages", ignore=shutil.ignore_patterns("__pyc*"))
    shutil.copy(ROOT / ".gitignore", folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "The packages"]):
        run(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def locate(repository, tmp_path_factory):
    """Where to install a package from, as "wheel" or "git"."""
    built = tmp_path_factory.mktemp("wheels")

    def locate(folder, source):
        if source == "git":
            return f"git+{repository.as_uri()}#subdirectory=packages/{folder}"
        if not (built / folder).exists():  # by way of the source distribution, as for a release
            uv("build", repository / "packages" / folder, "--out-dir", built / folder, cwd=built)
        return next((built / folder).glob("*.whl")).as_uri()

    return locate


def declared(folder, extras=()):
    """The package and those of Treadle's that it says it needs."""
    project = PROJECTS[folder]
    needs = project["dependencies"] + [
        need for extra in extras for need in project["optional-dependencies"][extra]
    ]
    names = {re.match(r"[\w-]+", need)[0] for need in needs}
    return {folder}.union(*(declared(FOLDERS[name]) for name in names & FOLDERS.keys()))


@pytest.mark.parametrize(
    ("folder", "extras"), INSTALLS, ids=["-".join([f, *extras]) for f, extras in INSTALLS]
)
def test_a_package_does_its_job_with_only_what_it_declares(folder, extras, locate, tmp_path):
    environment = Environment(tmp_path)
    jobs = shutil.copy(ROOT / "tests/installed_jobs.py", tmp_path)
    names = {PROJECTS[each]["name"]: each for each in declared(folder, extras)}
    # One environment serves both sources, so that a framework is unpacked and compiled once.
    for source in ("wheel", "git"):
        # Each of ours is named by its URL: on an index, these names may be a stranger's.
        urls = {name: locate(each, source) for name, each in names.items()}
        wanted = f"[{','.join(extras)}]" if extras else ""
        needs = [f"{n}{wanted if names[n] == folder else ''} @ {url}" for n, url in urls.items()]
        environment.pip("install", "--exact", *needs, *SYSTEM.get(folder, ()))
        assert environment.origins() == {
            name: url.removeprefix("git+").partition("#")[0] for name, url in urls.items()
        }
        (work := tmp_path / source).mkdir()
        job = "_".join([folder, *extras]).replace("-", "_")
        run(environment.bin / "python", "-I", jobs, job, cwd=work)


@pytest.mark.parametrize(("source", "runner"), [("wheel", "virtualenv"), ("git", "uv-venv-runner")])
def test_a_scaffolded_plugin_installs_trains_and_passes_its_tests(source, runner, locate, tmp_path):
    environment, core = Environment(tmp_path), locate("core", source)
    treadle, package = environment.bin / "treadle", tmp_path / "treadle-smooth-loss"
    environment.pip("install", core)
    run(treadle, "new-plugin", "smooth-loss", cwd=tmp_path)

    uv("build", package, "--out-dir", "dist", cwd=tmp_path)
    environment.pip("install", core, *tmp_path.glob("dist/*.whl"))
    installed = {each["name"] for each in json.loads(environment.pip("list", "--format=json"))}
    assert installed == {"numpy", "pluggy", "treadle", "treadle-smooth-loss"}
    assert re.search(r"smooth-loss +treadle-smooth-loss", run(treadle, "plugins", cwd=tmp_path))

    (tmp_path / "train.toml").write_text(
        'seed = 0\n[experiment]\nfactory = "treadle.testing:tiny_trainer"\n'
        "[plugins.smooth-loss]\ndecay = 0.5\n"
    )
    run(treadle, "run", "train.toml", cwd=tmp_path)
    rows = (tmp_path / "result/log.jsonl").read_text().splitlines()
    first, _, last = (json.loads(row)["smooth-loss/main/loss"] for row in rows)
    assert last < first

    # If tox looked past its own environment for pip, it would install into the one running this.
    (decoys := tmp_path / "decoys").mkdir()
    (decoys / "pip").symlink_to(shutil.which("false"))
    path = f"{decoys}{os.pathsep}{os.environ['PATH']}"
    shown = run(sys.executable, "-m", "tox", "--runner", runner, cwd=package, PATH=path)
    assert "2 passed" in shown
    assert list(package.glob(".tox/py/lib/*/site-packages/treadle_smooth_loss-*.dist-info"))
