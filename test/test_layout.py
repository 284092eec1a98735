"""The folders import one way, and a wheel holds all of them."""

import ast
import importlib.util
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from remelt.frontend.torch_internals import versions

ROOT = Path(__file__).parents[1]

# A folder may import only those after it. `runtime` and `dialects` are both at the bottom.
LAYERS = ["tools", "frontend", "pipelines", "codegen", "transforms", "dialects", "runtime"]
BESIDES = {
    "codegen": ["remelt.runtime", "torch"],
    "transforms": ["remelt.runtime", "torch"],
    "dialects": ["remelt.runtime", "torch"],
    "runtime": ["torch_mlir", "torch._dynamo", "torch._functorch", "torch._inductor"],
}
# For each folder, the modules that it must not import, not even inside a function.
FORBIDDEN = {
    folder: [f"remelt.{above}" for above in LAYERS[:depth]] + BESIDES.get(folder, [])
    for depth, folder in enumerate(LAYERS)
}


def sources(folder):
    return sorted((ROOT / folder).rglob("*.py"))


def imports(path):
    package = ".".join(["remelt", *path.relative_to(ROOT).parent.parts])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_imports_run_one_way(folder):
    assert sources(folder)
    offences = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in sources(folder)
        for name in imports(path)
        if any(f"{name}.".startswith(f"{banned}.") for banned in FORBIDDEN[folder])
    ]
    assert offences == []


def test_wheel_holds_every_source_file(tmp_path):
    tree = tmp_path / "tree"
    for folder in FORBIDDEN:
        shutil.copytree(ROOT / folder, tree / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for path in ROOT.glob("*.py"):
        shutil.copy(path, tree)
    wanted = {f"remelt/{p.relative_to(tree).as_posix()}" for p in tree.rglob("*") if p.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tree)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    done = subprocess.run([sys.executable, "-P", "-c", build], cwd=tree, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    (wheel,) = (tree / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith("remelt/")} == wanted
        assert any(name.endswith("/LICENSE") for name in archive.namelist())


def test_pip_installs_the_releases_of_torch_that_the_compiler_accepts():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (torch,) = (r for r in map(Requirement, project["dependencies"]) if r.name == "torch")
    assert tuple(torch.specifier.filter(f"2.{minor}" for minor in range(50))) == versions.TORCH
