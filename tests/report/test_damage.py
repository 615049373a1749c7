"""Whatever happened to the result files, a command gives a report or one line that says why not."""

import json
import shutil
from xml.etree import ElementTree

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from made_up import FORMATS, conformance, result, write

pytestmark = pytest.mark.slow

RESULTS = [result("a"), result("b", "fail"), result("c", "unsupported", missing_features=("adam",))]
NUMBERS = [0, -1, 3, 10**30, 1e308, -1e308, 5e-324, 0.0, None]
TEXTS = [
    "",
    "\n",
    "\x00",
    "\ud800",
    "pass",
    "error",
    "known",
    "0001-01-01T00:00:00+23:00",
    "2026-03-01",
    None,
]
OTHERS = [None, True, False, [], {}, [1.0], [""]]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("damage")
    write(root / "sound", RESULTS)
    return root


def places(value):
    """Every container and key inside; of a list, only its first item's."""
    for key in value if isinstance(value, dict) else range(len(value))[:1]:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def with_other_values(content, random):
    """Mostly of the same type, so that they get past the reader."""
    lines = [json.loads(line) for line in content.splitlines()]
    for _ in range(random.randint(1, 3)):
        container, key = random.choice(list(places(random.choice(lines))))
        if random.random() < 0.15:
            del container[key]
        else:
            kinds = {str: TEXTS, int: NUMBERS, float: NUMBERS}
            container[key] = random.choice(kinds.get(type(container[key]), OTHERS))
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def with_other_bytes(content, random):
    at = random.randrange(len(content))
    return (
        content[:at] + random.randbytes(random.randint(0, 2)) + content[at + random.choice([1, 9, 10**6]) :]
    )


def check(root, random):
    shutil.rmtree(root / "damaged", ignore_errors=True)
    path = shutil.copytree(root / "sound", root / "damaged") / random.choice(["run.json", "results.jsonl"])
    damage = with_other_bytes if random.random() < 0.2 else with_other_values
    path.write_bytes(damage(path.read_bytes(), random))
    commands = {form: ("report", root, "--format", form) for form in FORMATS}
    commands["diff"] = ("diff", *random.sample([root / "sound", root / "damaged"], 2))
    for name, command in commands.items():
        done = conformance(*command)
        if done.exit_code == 2:
            assert (done.stdout, done.stderr[:7]) == ("", "error: ")
            assert path.name in done.stderr or "nothing to compare" in done.stderr
        else:
            assert done.exit_code in (0, 1, 3)
            {"json": json.loads, "junit": ElementTree.fromstring}.get(name, str)(done.stdout)  # it parses
            assert done.stdout


@seed(7)
@settings(max_examples=40, deadline=None, database=None)
@given(random=st.randoms(use_true_random=True))
def test_damage_never_gives_a_traceback(root, random):
    check(root, random)


@pytest.mark.full
@seed(8)
@settings(max_examples=600, deadline=None, database=None)
@given(random=st.randoms(use_true_random=True))
def test_much_damage_never_gives_a_traceback(root, random):
    check(root, random)
