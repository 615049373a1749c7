import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def source_files() -> list[Path]:
    """What a commit of the working tree would hold, relative to its root: no leftovers of earlier builds."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
    return [Path(name) for name in names if (ROOT / name).is_file()]


@pytest.fixture
def checkout(source_files: list[Path], tmp_path: Path) -> Path:
    """A copy of the project that a test may change."""
    copy = tmp_path / "checkout"
    for file in source_files:
        (copy / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / file, copy / file)
    return copy
