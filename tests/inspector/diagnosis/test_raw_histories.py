"""Faults in prompts that hold a whole history as one text, where no list of messages shows the turns."""

import pytest

from tests.harness import report, write_lines
from tests.traffic import Writer, chat, system, user

TASK = Writer(1).text(25, "\n")
CARDS = [f"[Character {at}]\n{Writer(10 + at).text(6)}" for at in range(3)]


def histories(entry, runs=3, steps=10):
    """Each step of each run, interleaved, with the entries so far."""
    w = Writer()
    entries = [[entry(w, at) for at in range(steps)] for _ in range(runs)]
    return [(step, "\n".join(run[:step])) for step in range(steps) for run in entries]


def analyse(records, tmp_path):
    summary = report(write_lines(tmp_path / "log.jsonl", records), "--write-fixed", tmp_path / "fixed.jsonl")
    assert report(tmp_path / "fixed.jsonl")["findings"] == []
    return summary


@pytest.mark.parametrize("cue", ["", "\nNext:"])
def test_a_card_that_takes_turns_before_a_growing_story_is_found(cue, tmp_path):
    stories = histories(lambda w, at: f"Speaker {at % 3}: {w.text(5)}", steps=15)
    swapped = [{"prompt": f"{CARDS[step % 3]}\n\n{story}{cue}"} for step, story in stories]
    [finding] = analyse(swapped, tmp_path)["findings"]
    assert "Character" in finding["evidence"][0]
    steady = [{"prompt": "\n".join([*CARDS, story]) + cue} for _, story in stories]
    assert analyse(steady, tmp_path)["verdict"].startswith("Nothing to fix.")


@pytest.mark.parametrize(
    "entry",
    [
        lambda w, at: f"Step {at + 1}: {w.text(3)}",
        lambda w, at: f"Thought: {w.sentence()}\nAction: search\nObservation: {w.text(3)}\n",
        lambda w, at: f"<turn n={at}>\n{w.text(3)}\n</turn>",
        lambda w, at: w.text(4) + "\n",
    ],
)
@pytest.mark.parametrize("wrap", [lambda text: {"prompt": text}, lambda text: chat(system("You act."), user(text))])
def test_a_task_behind_a_growing_history_is_put_first(entry, wrap, tmp_path):
    steps = [history or "(none yet)" for _, history in histories(entry)]
    summary = analyse([wrap(f"## History\n{history}\n\n## Task\n{TASK}") for history in steps], tmp_path)
    [finding] = summary["findings"]
    twin = analyse([wrap(f"## Task\n{TASK}\n\n## History\n{history}") for history in steps], tmp_path)
    assert finding["hit_rate_after_fix"] > twin["hit_rate"] - 0.02
