from tests.fuzz import fuzz_events, fuzz_log


def test_a_damaged_log_gives_a_result_or_a_clear_error(tmp_path):
    assert {fuzz_log(seed, tmp_path) for seed in (*range(200), 3312)} == {True, False}


def test_damaged_frames_are_folded_or_counted():
    assert {fuzz_events(seed) for seed in range(300)} == {True, False}
