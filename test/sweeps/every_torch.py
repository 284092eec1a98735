"""Runs the whole suite on each release of torch that pyproject.toml allows.

    python -m sweeps.every_torch FOLDER [RELEASE ...] [--setup-only]

Each release has an environment in FOLDER, which later runs use again.
"""

import argparse
import re
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[2]
# pip would compile on one core. A few files in torch are for a later Python, and do not compile.
COMPILE = "import compileall, sys; compileall.compile_dir(sys.argv[1], quiet=2, workers=0)"


def allowed_releases(listing):
    """Of those that `pip index versions` lists, oldest first. A local build is no other release."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (torch,) = (r for r in map(Requirement, project["dependencies"]) if r.name == "torch")
    listed = re.search(r"^Available versions: (.*)$", listing, re.MULTILINE)[1].split(", ")
    releases = {Version(version).public for version in torch.specifier.filter(listed)}
    return sorted(releases, key=Version)


def commands(release, environment, setup_only):
    python = environment / "bin" / "python"
    if not python.exists():
        yield [sys.executable, "-m", "venv", environment]
    # Each time, since the requirements may have changed, or another checkout may have used it.
    packages = [f"torch=={release}", "-e", ".[test,cuda,examples]"]
    yield [python, "-P", "-m", "pip", "install", "--quiet", "--no-compile", *packages]
    yield [python, "-P", "-c", COMPILE, environment / "lib"]
    if not setup_only:
        yield ["make", "test-all", f"VENV={environment}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("releases", nargs="*", help="by default, all that the index has")
    parser.add_argument("--setup-only", action="store_true", help="install, but run no test")
    flags = parser.parse_args()
    index = [sys.executable, "-m", "pip", "index", "versions", "torch"]
    releases = flags.releases or allowed_releases(subprocess.check_output(index, text=True))
    if not releases:
        sys.exit("the index has no release of torch that pyproject.toml allows")
    passed = {}
    for release in releases:
        print(f"== torch {release}", flush=True)
        steps = commands(release, flags.folder.absolute() / release, flags.setup_only)
        passed[release] = all(subprocess.call(step, cwd=ROOT) == 0 for step in steps)
    success = "installed" if flags.setup_only else "passed"
    for release in releases:
        print(f"torch {release}: {success if passed[release] else 'FAILED'}")
    sys.exit(0 if all(passed.values()) else 1)


if __name__ == "__main__":
    main()
