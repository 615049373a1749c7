"""Run import-linter on the source as it is laid out once installed.

In the checkout adapters/ and references/ lie beside the package, where no contract would see an import
of `conformance.adapters` or follow one out of it.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tomllib


def main() -> int:
    pyproject = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))
    with tempfile.TemporaryDirectory() as installed:
        for package, source in sorted(pyproject["tool"]["setuptools"]["package-dir"].items()):
            shutil.copytree(source, Path(installed, *package.split(".")))
        shutil.copy(".importlinter", installed)
        return subprocess.call(["lint-imports", "--no-cache"], cwd=installed)


if __name__ == "__main__":
    sys.exit(main())
