"""Each lesson's claim, from what it measures on the real model. Claims about time rest on tokens computed."""

import asyncio
import re

import pytest

from engine.model.loader import load_runner
from inspector.lessons import paper
from inspector.lessons.course import Course, course_config, course_process
from inspector.lessons.drawing import Ink, draw
from inspector.lessons.lab import Lab
from inspector.lessons.layout import table_lines
from inspector.lessons.lesson import Subject
from inspector.lessons.measures import ROUNDING
from inspector.lessons.table import LESSONS
from inspector.tui.lesson_apps import CourseApp
from tests.harness import cli
from tests.inspector.tui.conftest import Screen


@pytest.fixture(scope="module")
def teach(own_cache, frees_models):
    config = course_config("cpu", pace=0)
    runner = load_runner(config)

    def run(name):
        run.lab = Lab(LESSONS[name].configured(config), runner, lambda _: None)
        run.results = [step.run(run.lab) for step in LESSONS[name].steps]
        for result in run.results:
            assert (result.picture is not None) == (LESSONS[name].subject is Subject.PICTURE)
            # The room under a card at 80x24.
            assert all(len(line) <= 75 for line in table_lines(result.table, 74))
            lines = draw(result.picture, 76, 12) if result.picture else []
            assert len(lines) <= 12
            assert all(len("".join(text for text, _ in line).rstrip()) <= 76 for line in lines)
        return [result.figures for result in run.results]

    return run


def drawn(picture, ink):
    return [text.strip() for line in draw(picture, 96, 18) for text, own in line if own is ink]


def test_basics_and_that_its_picture_has_the_engines_tokens_and_keys(teach):
    kv, prefix, blocks, hit = teach("basics")
    assert kv == {"token_bytes": 30 * 2 * 192 * 4}
    assert (prefix, blocks, hit) == (
        {"same": 9, "rest_differs": True},
        {"stored": 12, "tokens": 14},
        {"cached_tokens": 8},
    )
    one, both = (result.picture for result in teach.results[2:])
    assert " ".join(drawn(one, Ink.TOKEN)) == "The cat sat on the mat and then it went to sleep all day"
    assert set(drawn(both, Ink.KEY)) == {block.key.hex()[:6] for block in teach.lab.engine.pool.contents()}
    assert drawn(both, Ink.DIFFERING) == ["went", "tried"]
    assert drawn(both.unanswered(), Ink.KEY) == [*drawn(one, Ink.KEY), "?", "?", "?", "?"]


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
    assert [list(result.flagged) for result in teach.results] == [[1, 2, 3], [4, 5, 6], []]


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


def test_breakpoints(teach):
    late, early, lifetime = teach("breakpoints")
    assert late == {"share": pytest.approx(1.25), "read": 0}
    assert early == {"share": pytest.approx((1.25 + 3 * 0.1) / 4, abs=0.01), "pays_at": 2}
    assert lifetime["long_share"] < 1 < lifetime["short_share"]


def test_hybrid(teach):
    assert teach("hybrid") == [{"states": 1, "at_end": True}, {"hit": 0, "saved_after": 1}, {"hit": 8}]
    assert teach.results[-1].table[1:] == [["attention only", "0", "8", "8"], ["hybrid", "0", "0", "8"]]


def test_the_worksheet_has_every_question_and_only_the_key_has_the_answers(teach):
    teach("basics")
    worksheet = " ".join(cli("demo", "--worksheet", "--device", "none").stdout.split())
    key = " ".join(" ".join(paper.answer_key(LESSONS["basics"], teach.results)).split())
    assert all(step.question in worksheet for lesson in LESSONS.values() for step in lesson.steps)
    for step, result in zip(LESSONS["basics"].steps, teach.results, strict=True):
        assert (result.text in worksheet, result.text in key, step.question in key) == (False, True, True)
    assert "only one of" in cli("demo", "--worksheet", "--key").stderr


def test_a_wide_table_wraps_its_last_column():
    table = [["", "reply"], ["hit", "You may borrow eight books."]]
    assert table_lines(table, 20) == ["     reply", "hit  You may borrow", "     eight books."]


def test_the_list_and_a_handout():
    names = [line.split()[0] for line in cli("demo", "--list").stdout.splitlines()]
    assert (names, len(names)) == (list(LESSONS), 13)
    assert "Choose from basics, shared-prefix" in cli("demo", "nonsense").stderr
    handout = cli("demo", "chained-hash", "--plain").stdout
    assert all(words in handout for words in ("Predict: Which keys change?", "▒ computed", "Measured in this run"))


class CourseScreen(Screen):
    async def settle(self):
        await self.pilot.pause()

    async def until(self, words, where=None):
        async with asyncio.timeout(120):
            while words not in (self.words(where) if where else self.text()):
                await self.pilot.pause(0.05)


async def test_the_course_goes_from_the_menu_through_lessons_and_back_on_one_engine_process():
    with course_process() as process:
        async with CourseScreen(CourseApp(Course(process, "cpu", pace=0), None)).open((100, 30)) as d:
            await d.press("down", "enter")
            await d.until("→ run it")
            await d.press("i")
            assert "once the lesson's steps are done" in d.text("#hints")
            await d.press("question_mark")
            assert re.search(r"← +back one card", d.text())
            assert re.search(r", +one event back", d.text())
            await d.press("escape", "right")
            await d.until("wasted work", "#card")
            await d.press("right")
            await d.until("Predict: How many of its tokens")
            await d.until("A hit", "#picture")
            assert "█ hit" not in d.text("#picture")
            await d.press("right")
            await d.until("█ hit")
            await d.press("left", "left", "P")
            assert (d.listed(), "step 1 of 3" in d.text("#card")) == ([1, 2], True)
            while "your turn" not in d.text("#card"):
                await d.press("right")
            assert (d.listed(), "finding" in d.text("#header")) == ([1, 2, 3], False)
            assert not re.search("isolation|clear|first seen", d.text("#prompts"))
            await d.press("i", "H", "i", "enter")
            await d.until("Reply", "#detail")
            assert d.listed() == [1, 2, 3, 4]

            await d.press("escape", "right")
            await d.until("Lesson 2")
            # It is left at once, so its events are still on their way when the next lesson opens.
            await d.press("L")
            await d.until("How a prefix cache works")
            await d.press("down", "down", "enter")
            await d.until("→ run it")
            await d.press("right", "right")
            await d.until("The oldest prompt loses its last block")
            assert (d.listed(), "10 blocks" in d.text("#header")) == ([1, 2, 3], True)
            assert len(re.findall(r"\d b\d", d.text("#lru"))) == 9
