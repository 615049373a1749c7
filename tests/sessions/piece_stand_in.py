"""Stands in for `conformance` on an offline host. Reports are real; a piece copies a real result.

`script.json` says what a piece or a whole backend does instead of passing: fail, hang, crash or refuse.
"""

import json
import sys
import time
from pathlib import Path

here, arguments = Path(__file__).parent, sys.argv[1:]
if arguments[0] == "report":
    from conformance.cli import main

    main()

backend = "torch" if "torch" in arguments else "jax"
shard, out = (arguments[arguments.index(option) + 1] for option in ("--shard", "--out"))
name = f"{backend}{' --all' * ('--all' in arguments)} {shard}"
script = json.loads((here / "script.json").read_text())
fate = script.get(name) or script.get(backend)
with (here / "started").open("a") as started:
    print(name, file=started)
if fate == "refuse":
    print(f"error: {backend} finds no such device", file=sys.stderr)
    sys.exit(2)

number, of = map(int, shard.split("/"))
home = Path(out, f"{backend}-cpu")
folder = home / f"shard-{number}-of-{of}" if of > 1 else home
(home / "run.json").unlink(missing_ok=True)
folder.mkdir(parents=True, exist_ok=True)
run, result = (json.loads((here / file).read_text()) for file in ("run.json", "results.jsonl"))
run |= {"backend": backend, "planned": 2, "shards": of, "shards_present": [number], "selection": out[-3:]}
(folder / "run.json").write_text(json.dumps(run))
result |= {"backend": backend, "status": "fail" if fate == "fail" else "pass"}
lines = [json.dumps(result | {"case": f"sgd/{number}-{each}"}) + "\n" for each in range(2)]
(folder / "results.jsonl").write_text("".join(lines[: 1 if fate in ("hang", "crash") else 2]))
if fate == "hang":
    (here / "hanging").touch()
    time.sleep(600)
sys.exit(1 if fate in ("fail", "crash") else 0)
