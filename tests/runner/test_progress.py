import queue

import pytest

from conformance.cli import output


@pytest.fixture
def log(monkeypatch):
    lines = queue.SimpleQueue()
    monkeypatch.setattr(output, "say", lambda text, err: lines.put(text.partition(", after")[0]))
    monkeypatch.setattr("rich.console.Console.is_terminal", False)
    return lines


def test_a_log_hears_again_and_again_of_one_slow_item(log, monkeypatch):
    monkeypatch.setattr(output, "_REPEAT_SECONDS", 0.001)
    with output.progress("references", 3) as (tick, doing):
        tick()
        doing("storing ours/gpt")
        assert {log.get(timeout=60) for _ in range(3)} == {"references: 1 of 3, storing ours/gpt"}


def test_of_many_items_a_log_gets_a_line_per_tenth(log, monkeypatch):
    monkeypatch.setattr(output, "_REPEAT_SECONDS", 1e6)
    with output.progress("references", 200) as (tick, doing):
        for _ in range(200):
            doing("storing")
            tick()
    assert (log.qsize(), log.get()) == (10, "references: 20 of 200, storing")


def test_a_terminal_shows_what_is_being_done(log, monkeypatch, capsys):
    monkeypatch.setattr("rich.console.Console.is_terminal", True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    with output.progress("references", 3) as (_, doing):
        doing("storing [ours]")
    assert "references: storing [ours]" in capsys.readouterr().err
    assert log.empty()
