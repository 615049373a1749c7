"""Pack the project, and the wheels that an offline host may lack, as one file that Python runs."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import zipapp
from pathlib import Path

from conformance.runner.backends import load_adapter

ROOT = Path(__file__).resolve().parents[1]
# They narrow the choice of the other versions, but are never packed. The last two come with JAX.
THE_HOSTS_OWN = ("numpy", "torch", "jax", "jaxlib", "opt-einsum", "scipy")
# Flax asks for them, but only to save checkpoints. With all that they need, they would triple the size.
UNUSED = ("orbax-checkpoint", "orbax-export", "tensorstore")


def main() -> None:
    options = parse()
    try:
        with tempfile.TemporaryDirectory() as folder:
            wheels = Path(folder, "wheels")
            for_jax = load_adapter("jax").packages if options.jax != "none" else ()
            pins = resolve(options, for_jax, Path(folder))
            download(pins, options, wheels)
            # Through the source distribution, so that nothing left in build/ gets in.
            tool("uv", "build", "--quiet", "--out-dir", Path(folder, "built"), ROOT)
            shutil.copy(next(Path(folder, "built").glob("*.whl")), wheels)
            write_pack(wheels, options.python, options.platform, for_jax, options.output)
    except OSError as error:
        stop(f"{error.filename}: {error.strerror}")
    print(f"{options.output}: {options.output.stat().st_size / 2**20:.1f} MiB. Copy it to the host, and run")
    print(f"  python3 {options.output.name}")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "nox -s pack --", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--python", default="3.12", help="the host's Python")
    parser.add_argument("--platform", default="manylinux_2_28_x86_64", help="its glibc, or an older one")
    parser.add_argument("--numpy", default="2.5", help="its NumPy")
    parser.add_argument("--jax", default="0.11.2", help="its JAX, or none")
    parser.add_argument("-o", "--output", type=Path, default="dist/conformance.pyz", help="the pack")
    options = parser.parse_args()
    for name, pattern in [
        ("python", r"3\.[1-9]\d"),
        ("platform", r"manylinux_2_\d\d_(x86_64|aarch64)"),
        ("numpy", r"\d+(\.\d+)+"),
        ("jax", r"\d+(\.\d+)+|none"),
    ]:
        if not re.fullmatch(pattern, value := getattr(options, name)):
            parser.error(f"--{name} {value}: write it like {parser.get_default(name)}")
    return options


def resolve(options: argparse.Namespace, for_jax: tuple[str, ...], folder: Path) -> list[str]:
    """The newest releases that suit the host. pip would read markers for this Python instead of that one."""
    host = [f"numpy=={options.numpy}.*", *([f"jax=={options.jax}.*"] if for_jax else [])]
    (wanted := folder / "wanted.txt").write_text("\n".join([*host, *for_jax]), "utf-8")
    (unused := folder / "unused.txt").write_text("\n".join(UNUSED), "utf-8")
    _, _, glibc, machine = options.platform.split("_", 3)
    return tool(
        *("uv", "pip", "compile", ROOT / "pyproject.toml", wanted, "--excludes", unused),
        *("--python-version", options.python, "--python-platform", f"{machine}-manylinux_2_{glibc}"),
        *("--only-binary=:all:", "--no-header", "--no-annotate", "--color=never", "--python", sys.executable),
        *(f"--no-emit-package={name}" for name in THE_HOSTS_OWN),
    ).split()


def download(pins: list[str], options: argparse.Namespace, wheels: Path) -> None:
    _, _, glibc, machine = options.platform.split("_", 3)
    tags = [*(f"manylinux_2_{older}" for older in range(int(glibc), 4, -1)), "manylinux2014"]
    tool(
        *("pip", "download", "--no-deps", "--only-binary=:all:", "--dest", wheels, *pins),
        *("--python-version", options.python, "--implementation", "cp"),
        *(f"--platform={tag}_{machine}" for tag in tags),  # pip does not take older ones unasked
    )


def write_pack(wheels: Path, python: str, platform: str, for_jax: tuple[str, ...], output: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(wheels, Path(folder, "wheels"))
        at_home = shutil.ignore_patterns("__pycache__", "pack.py")
        shutil.copytree(ROOT / "offline", Path(folder, "offline"), ignore=at_home)
        manifest = {"python": python, "machine": platform.split("_", 3)[3], "for_jax": for_jax}
        Path(folder, "manifest.json").write_text(json.dumps(manifest), "utf-8")
        output.parent.mkdir(parents=True, exist_ok=True)
        zipapp.create_archive(folder, output, main="offline.main:main", compressed=True)


def tool(*command: object) -> str:
    done = subprocess.run([sys.executable, "-m", *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        stop(f"{command[0]} failed, so nothing was packed:\n{done.stderr.strip()}")
    return done.stdout


def stop(message: str) -> None:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    main()
