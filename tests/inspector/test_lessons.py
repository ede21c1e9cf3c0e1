"""Each lesson's claim, from what it measures on the real model. Claims about time rest on tokens computed."""

import pytest

from engine.config import EngineConfig
from engine.model.loader import load_runner
from inspector.lessons.course import Course, engine_for
from inspector.lessons.lab import Lab
from inspector.lessons.table import LESSONS
from inspector.tui.lesson_apps import LessonApp, Menu
from tests.harness import cli
from tests.inspector.tui.conftest import Screen

ROUNDING = 1e-3


@pytest.fixture(scope="module")
def teach(own_cache):
    most = max(lesson.num_blocks for lesson in LESSONS.values())
    runner = load_runner(EngineConfig(device="cpu", num_blocks=most))

    def run(name):
        run.lab = Lab(EngineConfig(num_blocks=LESSONS[name].num_blocks), runner, lambda _: None)
        return [step.run(run.lab).figures for step in LESSONS[name].steps]

    return run


def test_shared_prefix(teach):
    cold, hit, answer = teach("shared-prefix")
    assert max(cold["shared_gap"], answer["logit_gap"]) < ROUNDING < 1 < cold["later_gap"]
    assert 3 * hit["warm_tokens"] < hit["cold_tokens"]


def test_chained_hash(teach):
    assert teach("chained-hash") == [{"keys": 4}, {"changed": 3, "first_changed": 1}, {"cached_tokens": 48}]


def test_refcounts(teach):
    shared, held, fallen = teach("refcounts")
    assert (shared["refcount"], 2 * shared["in_use"] <= shared["alone"]) == (3, True)
    assert held == {"waits": True, "evictions": 0}
    assert (fallen["last_refcount"], fallen["still_cached"], fallen["evictions"] > 0) == (0, True, True)


def test_eviction(teach):
    assert teach("eviction") == [{"position": 2}, {"left": 1, "head_kept": True}, {"bread": 3, "bees": 0}]


def test_variable_first(teach):
    clock, user, moved = (step["hit_rate"] for step in teach("variable-first"))
    assert clock == user == 0 < 0.65 < moved


def test_wrong_offset(teach):
    control, moved, all_moved = teach("wrong-offset")
    assert max(control["logit_gap"], all_moved["logit_gap"]) < ROUNDING < 1 < moved["logit_gap"]
    assert moved["cached_tokens"] == control["cached_tokens"] > 0


def test_unchained_and_that_nothing_broken_is_left_for_the_learner(teach):
    chained, unchained = teach("unchained")
    assert (chained["shared_blocks"], unchained["shared_blocks"], unchained["same_reply"]) == (0, 2, False)
    assert unchained["logit_gap"] > 1
    assert teach.lab.hand_over().pool.keys() == {}


def test_sampling(teach):
    kv, keyed, unkeyed = teach("sampling")
    assert (kv["kv_gap"] < ROUNDING, kv["same_reply"]) == (True, False)
    assert (keyed["hit_rate"], unkeyed["hit_rate"] > 0.6, unkeyed["same_replies"]) == (0, True, 4)


def test_tenants(teach):
    assert [step["right_by_tokens"] for step in teach("tenants")] == [8, 4]


def test_radix(teach):
    hits, cost, fine = teach("radix")
    assert (hits["equal"], hits["hits"] > 0, cost["nodes"] < cost["blocks"]) == (True, True, True)
    assert 0 <= fine["least_gain"] < fine["largest_gain"] < 16


def test_the_list_and_a_handout():
    names = [line.split()[0] for line in cli("demo", "--list").stdout.splitlines()]
    assert (names, len(names)) == (list(LESSONS), 10)
    assert "Choose from shared-prefix" in cli("demo", "nonsense").stderr
    handout = cli("demo", "chained-hash", "--plain").stdout
    assert all(words in handout for words in ("Predict: Which keys change?", "the same", "Measured in this run"))


async def test_the_menu_names_the_chosen_lesson():
    async with Menu("dark", after="refcounts").run_test() as pilot:
        await pilot.press("down", "enter")
    assert pilot.app.return_value == "variable-first"


async def test_a_lesson_steps_forward_and_back_and_ends_with_the_learners_turn():
    async def until(words, where="#card"):
        while words not in d.words(where):
            await d.pilot.pause(0.05)

    with engine_for(LESSONS["chained-hash"]) as process:
        course = Course(LESSONS["chained-hash"], process, "cpu", pace=0)
        async with Screen(LessonApp(course)).open((100, 30)) as d:
            await until("→ run it")
            await d.press("f", "right_square_bracket", "i", "z", "r")
            assert d.listed() == []
            assert ("Predict: How many blocks" in d.text("#card"), "Your turn comes" in d.text("#hints")) == (
                True,
                True,
            )
            await d.press("right")
            await until("Only full blocks are cached")
            assert (d.listed(), "Block b1" in d.text("#detail")) == ([1], True)
            await d.press("right", "right")
            await until("3 of 4, so only 1 block hit")
            await d.press("left", "left")
            assert (d.listed(), "step 1 of 3" in d.text("#card")) == ([1], True)
            while "your turn" not in d.text("#card"):
                await d.press("right")
            await d.press("i", "H", "i", "enter")
            await until("Reply", "#detail")
            assert d.listed() == [1, 2, 3, 4]
