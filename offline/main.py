"""Run PyTorch and JAX, with and without --all, for a few minutes. Call it again until it has finished."""

import argparse
import fcntl
import os
import signal
import sys
import time
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from offline.packages import Refusal, unpack

STATE = "state.json"
SCRATCH = "scratch"  # packages and caches, which stay out of the archive


def main() -> None:
    began = time.monotonic()
    options, arguments = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Ctrl-C, which leaves an archive
    folder = options.out.resolve()
    try:
        (scratch := prepare(folder)).mkdir(parents=True, exist_ok=True)
        with (scratch / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Refusal(f"another call is at work in {folder}; wait for it") from None
            keep_caches_in(scratch)
            site = unpack(Path(__file__).parents[1], scratch)
            sys.path.insert(0, str(site))
            from offline.call import call

            status = call(folder, site, options, arguments, deadline=began + 60 * options.minutes)
    except (Refusal, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        status = 2
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)


def parse() -> tuple[argparse.Namespace, list[str]]:
    epilog = "Other arguments, such as -k, go to `conformance run`."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, allow_abbrev=False)
    parser.add_argument("--device", default="cuda", help="default: cuda")
    parser.add_argument("--minutes", type=float, default=9, help="when the cases stop; default: 9")
    parser.add_argument("--jobs", type=int, help="pieces at once; default: by cores and memory")
    parser.add_argument(
        "--out", type=Path, default="gpu-results", metavar="DIR", help="and DIR.zip; default: gpu-results"
    )
    options, arguments = parser.parse_known_args()
    if not options.minutes > 0 or (options.jobs is not None and options.jobs < 1):
        parser.error("--minutes and --jobs must be above 0")
    if ours := {"--all", "--shard"} & {argument.partition("=")[0] for argument in arguments}:
        parser.error(f"leave out {min(ours)}: this command chooses it for each piece")
    return options, arguments


def prepare(folder: Path) -> Path:
    """Returns the scratch folder. A new machine goes on from the archive that the last one left."""
    archive = archive_of(folder)
    if not (folder / STATE).exists():
        if folder.exists() and {entry.name for entry in folder.iterdir()} - {SCRATCH}:
            raise Refusal(f"{folder} holds other files; pass another --out")
        if archive.exists():
            try:
                with ZipFile(archive) as stored:
                    state = stored.getinfo(STATE)  # last, since it says that the rest is there
                    stored.extractall(folder, [*(x for x in stored.infolist() if x is not state), state])
            except (BadZipFile, KeyError):
                raise Refusal(f"{archive} is damaged or not of this command; move it away") from None
    return folder / SCRATCH


def archive_of(folder: Path) -> Path:
    return Path(f"{folder}.zip")


def keep_caches_in(scratch: Path) -> None:
    """So that nothing is written to the host's packages or home, not even bytecode."""
    for variable in ("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
        os.environ[variable] = str(scratch / "cache" / variable.partition("_")[0].lower())
    sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"] = str(scratch / "cache/python")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every process would compile its framework anew
