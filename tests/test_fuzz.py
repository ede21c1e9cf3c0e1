from contextlib import suppress

from engine.errors import UserError
from inspector.logs.format_names import TITLES
from inspector.logs.reader import read_logs
from tests.fuzz import fuzz_events, fuzz_log, fuzz_recording
from tests.harness import write_lines
from tests.inspector.logs import seeds


def test_the_fuzzer_has_a_seed_of_every_format(tmp_path):
    found = set()
    for lines in (*seeds.logs(), *([text] for text in seeds.texts())):
        with suppress(UserError):
            found.update(read_logs([str(write_lines(tmp_path / "log", lines))]).inputs[0].formats)
    assert found == set(TITLES)


def test_a_damaged_log_gives_a_result_or_a_clear_error(tmp_path):
    assert {fuzz_log(seed, tmp_path) for seed in range(100)} == {True, False}


def test_damaged_frames_are_folded_or_counted():
    assert {fuzz_events(seed) for seed in range(300)} == {True, False}


def test_a_damaged_recording_gives_a_result_or_a_clear_error(tmp_path):
    assert {fuzz_recording(seed, tmp_path) for seed in (*range(30), 2066, 2274)} == {True, False}
