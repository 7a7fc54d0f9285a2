import subprocess
import sys
import tomllib
import zipfile
from graphlib import TopologicalSorter
from importlib.metadata import version

import grimp
import yaml

from covnet.config.recipes import bundled_names
from tests.runs import ROOT


def test_the_wheel_holds_the_configs_and_finds_them(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = wheel.namelist()
        wheel.extractall(tmp_path)
    sources = {p.relative_to(ROOT).as_posix() for p in ROOT.glob("covnet/**/*.jinja")}
    configs = {f"covnet/configs/{name}" for name in bundled_names()}
    assert {"covnet/py.typed", *sources, *configs} <= set(names)
    assert any(name.endswith("/LICENSE") for name in names)
    command = [sys.executable, "-m", "covnet", "recipes"]
    listed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert str(tmp_path / "covnet" / "configs") in listed.stdout


def test_the_version_is_the_same_everywhere():
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == version("covnet")
    assert f"## {version('covnet')}" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")


def test_every_dependency_has_a_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert [line for line in project["dependencies"] if ">=" not in line] == []


def test_no_two_modules_import_each_other():
    graph = grimp.build_graph("covnet", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)
