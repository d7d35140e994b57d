import sys
import textwrap

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def install(tmp_path):
    """Install a one-module package, with real metadata, for this test alone."""
    modules = []

    def install(package, source, **groups):
        module = package.replace("-", "_")
        site = tmp_path / f"site-{package}"
        info = site / f"{module}-1.2.dist-info"
        info.mkdir(parents=True)
        (site / f"{module}.py").write_text(textwrap.dedent(source))
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.2\n")
        points = "".join(f"[treadle.{group}]\n{line}\n" for group, line in groups.items())
        (info / "entry_points.txt").write_text(points)
        sys.path.append(str(site))
        modules.append(module)

    yield install
    for module in modules:
        sys.modules.pop(module, None)
