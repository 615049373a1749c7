"""Known-bug files as people save and mistype them."""

from pathlib import Path

import pytest

from conformance.errors import InputError
from conformance.runner.known_bugs import read_declarations

KNOWN_BUGS = (Path(__file__).parent / "samples" / "known-bugs-1.toml").read_text("utf-8")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_known_bugs_of_format_1_keep_opening(encoding, tmp_path):
    (path := tmp_path / "已知 bugs.TOML").write_text(KNOWN_BUGS, encoding, newline="\r\n")
    found = read_declarations(path)
    assert [each.summary for each in found.convention + found.bug] == ["根号内的 eps", "statistics stay"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("format = 1", "format = 2\nnovelty = 1", "a known-bug file of format 2, and this version reads 1"),
        ("[[bug]]", "[[bugs]]", "did you mean 'bug'"),
        ("backend =", "backends =", "did you mean 'backend'"),
        ("backend =", "tensors =", "unknown key 'tensors'; choose from backend"),  # a bug has it
        ("{1,9}", "{99999999999}", "no regular expression"),
    ],
)
def test_a_newer_or_mistyped_known_bug_file_is_refused(old, new, cause, tmp_path):
    (path := tmp_path / "bugs.toml").write_text(KNOWN_BUGS.replace(old, new), "utf-8")
    with pytest.raises(InputError, match=cause):
        read_declarations(path)
