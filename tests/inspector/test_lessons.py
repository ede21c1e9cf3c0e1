"""Each lesson's claim. Those about KV and logits are measured on the real model; those about keys need none."""

import asyncio
import contextlib
import html
import re
import threading
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from engine.commands import Start
from engine.model.loader import load_runner
from engine.process.child import Inbox
from inspector.lessons import child, paper
from inspector.lessons.course import Course, course_config
from inspector.lessons.drawing import Ink, draw, plain_lines, table_lines
from inspector.lessons.lab import Lab, rehearse
from inspector.lessons.measures import ROUNDING
from inspector.lessons.table import LESSONS
from inspector.prompts.encoder import Encoder, TextOptions
from inspector.tui.lesson_apps import CourseApp
from tests.harness import cli
from tests.inspector.tui.conftest import Screen

CONFIG = course_config("cpu", pace=0)
NEED_THE_MODEL = ("basics", "shared-prefix", "wrong-offset", "unchained", "sampling")


@pytest.fixture(scope="module")
def encoder(own_cache):
    return Encoder(TextOptions())


@pytest.fixture(scope="module")
def teach(encoder, frees_models):
    runner = load_runner(CONFIG)
    # As if untimed, so that the prompts do not depend on this machine's speed.
    runner.info = replace(runner.info, prefill_tokens_per_second=None)

    def run(name):
        run.lab = Lab(LESSONS[name], CONFIG, encoder, runner if name in NEED_THE_MODEL else None)
        run.results = [step.run(run.lab) for step in LESSONS[name].steps]
        for result, rehearsed in zip(run.results, rehearse(LESSONS[name], encoder), strict=True):
            # The room under a card at 80x24.
            assert all(len(line) <= 75 for line in table_lines(result.table, 74))
            for picture in (result.question_picture, result.picture):
                lines = draw(picture, 76, 12)
                assert 4 <= len(lines) <= 12
                assert all(len("".join(text for text, _ in line).rstrip()) <= 76 for line in lines)
            # The one question that shows earlier replies has them blank on a worksheet.
            if result is not run.results[-1] or name != "sampling":
                assert rehearsed.question_picture == result.question_picture
        return [result.figures for result in run.results]

    return run


def rows(picture):
    """Each row's name, with each of its boxes' names and outcomes."""
    return {chain.name: [(box.name, box.outcome) for box in chain.boxes] for chain in picture.chains}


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
    compared = [("block 0", "as in A"), ("4 blocks", "as in A"), ("block 5", "differs")]
    assert rows(teach.results[0].picture)["Prompt B"][:3] == compared


@pytest.mark.parametrize("name", ["shared-prefix", "tenants"])
def test_a_prefix_grows_with_the_devices_speed_and_a_context_too_short_is_said(name, encoder, tiny_model):
    runner = load_runner(replace(CONFIG, model=tiny_model))
    assert runner.info.prefill_tokens_per_second

    def hit_and_words(tokens_per_second):
        runner.info = replace(runner.info, step_overhead_ms=20, prefill_tokens_per_second=tokens_per_second)
        lab = Lab(LESSONS[name], CONFIG, encoder, runner)
        words = " ".join(step.run(lab).text for step in LESSONS[name].steps)
        return max(prompt.cached_tokens for prompt in lab.view.prompts.values()), words

    (slow, _), (fast, plain), (fastest, caveat) = map(hit_and_words, (100, 4000, 100_000))
    # A miss takes four times a hit's 20 ms from 240 tokens on.
    assert slow <= 192 < 240 <= fast < fastest < 512
    assert ("not clearly faster" in plain, "whole context, 512 tokens" in caveat) == (False, True)


def test_chained_hash(teach):
    assert teach("chained-hash") == [{"keys": 4}, {"changed": 3, "first_changed": 1}, {"cached_tokens": 48}]


def test_refcounts(teach):
    shared, held, fallen = teach("refcounts")
    assert (shared["refcount"], 2 * shared["in_use"] <= shared["alone"]) == (3, True)
    assert held == {"waits": True, "evictions": 0}
    assert (fallen["last_refcount"], fallen["still_cached"], fallen["evictions"] > 0) == (0, True, True)
    tree = plain_lines(teach.results[0].picture, 76)
    assert ["refcount 3" in line for line in tree].count(True) == 1
    assert re.findall(r"(#\d) +([├╰])─+▶", "\n".join(tree)) == [("#2", "├"), ("#3", "╰")]
    last = "\n".join(plain_lines(teach.results[2].picture, 76))
    assert sum(map(int, re.findall(r"evicted: (\d+)", last))) == fallen["evictions"]
    assert "Tides rise" in last


def test_eviction(teach):
    assert teach("eviction") == [{"position": 2}, {"left": 1, "head_kept": True}, {"bread": 3, "bees": 0}]
    before, after = rows(teach.results[2].question_picture), rows(teach.results[2].picture)
    assert (before["bread"][-1], before["bees"][-1]) == (("b5", "LRU 2"), ("b8", "LRU 5"))
    assert (after["bread"][-1], after["bees"][-1]) == (("b5", "LRU 3"), ("was b8", "evicted"))
    assert after["tides"] == [("was b0", "evicted")]
    assert [(len(row), row[-1][1]) for row in (before["comets"], after["library"])] == [(3, "partial"), (5, "partial")]


def test_variable_first(teach):
    clock, user, moved = (step["hit_rate"] for step in teach("variable-first"))
    assert clock == user == 0 < 0.65 < moved
    assert [list(result.flagged) for result in teach.results] == [[1, 2, 3], [4, 5, 6], []]


def test_wrong_offset(teach):
    control, moved, all_moved = teach("wrong-offset")
    assert max(control["logit_gap"], all_moved["logit_gap"]) < ROUNDING < 1 < moved["logit_gap"]
    assert moved["cached_tokens"] == control["cached_tokens"] > 0
    assert rows(teach.results[1].picture)["Moved"][-2:] == [("256 later", ""), ("at 256–335", "hit, and wrong")]


def test_unchained_and_that_nothing_broken_is_left_for_the_learner(teach):
    chained, unchained = teach("unchained")
    assert (chained["shared_blocks"], unchained["shared_blocks"], unchained["same_reply"]) == (0, 2, False)
    assert unchained["logit_gap"] > 1
    assert teach.lab.hand_over().pool.keys() == {}


def test_sampling(teach):
    kv, keyed, unkeyed = teach("sampling")
    assert (kv["kv_gap"] < ROUNDING, kv["same_reply"]) == (True, False)
    assert (keyed, unkeyed) == ({"hits": 0}, {"hits": 2, "same_replies": 3})
    asked = teach.results[2].question_picture
    assert rows(asked)["temperature 0"] == [("the prompt", "?"), ("its reply", "?"), ("step 2's reply", "")]
    assert "The reading room is" in " ".join(drawn(asked, Ink.TOKEN))


def test_tenants(teach):
    assert [step["right_by_tokens"] for step in teach("tenants")] == [8, 4]


def test_radix(teach):
    hits, cost, fine = teach("radix")
    assert (hits["equal"], hits["hits"] > 0, cost["nodes"] < cost["blocks"]) == (True, True, True)
    assert cost["nodes"] == len(rows(teach.results[1].picture)["In the tree"]) == 3
    # An arrow leads to each of the five nodes but the first.
    assert "".join(plain_lines(teach.results[2].picture, 76)).count("▶") == 4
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
    taught = SimpleNamespace(lesson=LESSONS["basics"], results=teach.results, provenance="")
    worksheet = " ".join(cli("demo", "--worksheet", "--device", "none").stdout.split())
    key = " ".join(paper.answers([taught], is_key=True).split())
    assert all(step.question in worksheet for lesson in LESSONS.values() for step in lesson.steps)
    for step, result in zip(LESSONS["basics"].steps, teach.results, strict=True):
        assert (result.text in worksheet, result.text in key, step.question in key) == (False, True, True)
    assert ("key root──────▶ e8a1eb" in worksheet, "shaded" in worksheet) == (True, False)
    assert ("591c40" in worksheet, "591c40" in key) == (False, True)
    assert "only one of" in cli("demo", "--worksheet", "--key").stderr


def test_with_no_tokenizer_the_worksheet_still_has_its_questions(tmp_path, monkeypatch):
    monkeypatch.setattr(paper, "TextOptions", lambda: TextOptions(str(tmp_path)))
    result = cli("demo", "4", "--worksheet")
    assert (result.exit_code, "bread or bees?" in result.stdout, "has no pictures" in result.stderr) == (0, True, True)


def test_a_wide_table_wraps_its_last_column():
    table = [["", "reply"], ["hit", "You may borrow eight books."]]
    assert table_lines(table, 20) == ["     reply", "hit  You may borrow", "     eight books."]


def test_the_list_has_numbers_and_minutes():
    lines = [line.split() for line in cli("demo", "--list").stdout.splitlines()]
    assert [line[:2] for line in lines] == [[name, str(number)] for number, name in enumerate(LESSONS)]
    assert (len(lines), lines[0][-2:]) == (13, ["10", "min"])
    assert re.findall(r"^\S+", cli("demo", "4", "basics", "eviction", "--list").stdout, re.M) == ["eviction", "basics"]
    assert "Choose from basics, shared-prefix" in cli("demo", "13").stderr


def test_slides_have_each_answer_after_its_question_and_fetch_nothing(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr("inspector.lessons.course.course_process", lambda: contextlib.closing(InThread(tiny_model)))
    assert "folder that exists" in cli("demo", "--html", str(tmp_path / "missing" / "slides.html")).stderr
    assert cli("demo", "2", "hybrid", "--html", str(tmp_path / "slides.html")).exit_code == 0
    page = (tmp_path / "slides.html").read_text(encoding="utf-8")
    assert not re.search(r"https?:|src=|url\(|<\|im_|`", page)
    slides = [html.unescape(re.sub("<.*?>", "", slide)) for slide in re.findall("<section.*?</section>", page, re.S)]
    assert len(slides) == 1 + 2 * (3 * 2 + 1)
    assert all("╭ block 0" in slide for slide in slides[1:7] + slides[8:14])
    question, answer = slides[3:5]
    assert ("Predict: Which keys change?" in question, "■ hit" in question) == (True, False)
    assert all(words in answer for words in ("3 of 4, so only 1 block hit", "■ hit", "Measured in this run"))
    assert ("your turn" in slides[7], "Lesson 12" in slides[8]) == (True, True)


class InThread:
    """The course's process as a thread, with the tiny model."""

    def __init__(self, model):
        self.model, self.inbox, self.batches = model, Inbox(), Inbox()
        self.publish = self.batches.put

    def send(self, command):
        if isinstance(command, Start):
            runner = load_runner(replace(command.config, model=self.model))
            threading.Thread(target=self._teach, args=(command.config, runner), daemon=True).start()
        else:
            self.inbox.put((command, 0.0))

    def _teach(self, config, runner):
        with contextlib.suppress(EOFError):
            child.teach(config, runner, self.inbox, self)

    def receive(self):
        return [self.batches.get() for _ in range(self.batches.qsize())]

    def someone_subscribed(self):
        if self.model is None:
            raise EOFError
        return False

    def close(self):
        self.model = None


def test_a_handout_from_the_courses_own_process(tiny_model, monkeypatch):
    monkeypatch.setattr("inspector.lessons.course.course_config", lambda *_: replace(CONFIG, model=tiny_model))
    handout = cli("demo", "chained-hash", "--plain").stdout
    assert all(words in handout for words in ("Predict: Which keys change?", "□ computed", "Measured in this run"))


class CourseScreen(Screen):
    async def settle(self):
        await self.pilot.pause()

    async def until(self, words, where=None):
        async with asyncio.timeout(120):
            while words not in (self.words(where) if where else self.text()):
                await self.pilot.pause(0.05)


async def test_the_course_goes_from_the_menu_through_lessons_and_back_on_one_engine(tiny_model):
    with contextlib.closing(InThread(tiny_model)) as process:
        async with CourseScreen(CourseApp(Course(process, "cpu", pace=0), [])).open((100, 36)) as d:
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
            assert "■ hit" not in d.text("#picture")
            await d.press("right")
            await d.until("■ hit")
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
            assert re.findall(r"^│ (\w+) +│", d.text("#picture"), re.M) == ["tides", "bread", "bees"]
            await d.press("right")
            await d.until("Tides, the oldest, loses its last block")
            # The step has played on the map too, which leaves the arrow keys to the lesson.
            assert re.search(r"b2 +▪ LRU 1 ", d.text("#blocks"))
            await d.press("right", "P")
            assert "step 2 of 3" in d.text("#card")
            assert (d.listed(), "10 blocks" in d.text("#header")) == ([1, 2, 3], True)
            assert len(re.findall(r"\d b\d", d.text("#lru"))) == 9


async def test_chosen_lessons_play_in_their_order_and_have_pictures_while_the_model_loads():
    class NeverLoads:
        send, receive = [].append, list

    chosen = [LESSONS["eviction"], LESSONS["basics"]]
    async with CourseScreen(CourseApp(Course(NeverLoads, "cpu", pace=0), chosen)).open((80, 24)) as d:
        await d.until("bread", "#picture")
        assert (d.app.screen.card.following, "LRU 3" in d.text()) == (
            chosen[1],
            False,
        )
