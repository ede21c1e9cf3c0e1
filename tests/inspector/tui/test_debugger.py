"""Causes, fixes, time travel, the tree and searching, as a person at the keys meets them."""

import json
import re
import shlex
import stat

import pytest
from textual import events

from inspector.logs.demo_traffic import demo_traffic
from inspector.logs.reader import read_logs
from inspector.logs.samples import sample_path
from tests.harness import cli, report, write_lines
from tests.traffic import Writer

LONG = Writer(1).text(6)


def sample(name):
    return read_logs([str(sample_path(name))])


def log_of(tmp_path, *texts):
    return read_logs([str(write_lines(tmp_path / "log.jsonl", [{"prompt": text} for text in texts]))])


@pytest.fixture
def evicting(tmp_path):
    """On 12 blocks, the second and third push the first out, and then it comes again."""
    return log_of(tmp_path, LONG, Writer(2).text(6), Writer(3).text(6), LONG)


async def test_a_miss_shows_its_cause_and_one_key_fixes_it(dashboard):
    log = sample("clock_first")
    del log.requests[2:]
    async with dashboard(log) as d:
        await d.play_all()
        detail = d.words("#detail")
        assert "A clock changes before stable text Differs from #0 at token" in detail
        assert re.search(r"#0 Time: «[\d:]+»⏎You are.* #1 Time: «[\d:]+»⏎You are", detail)
        promised = re.search(r"Press R to resend it fixed: (\d+) of.* Move the varying text", detail)[1]
        await d.press("R")
        assert re.search("#1 is sent again, fixed, as #3.* #0 goes first, fixed too, as #2", d.text("#hints"))
        await d.play_all()
        assert f"{promised} of " in d.words("#detail")
        assert (d.view.prompts[3].cached_tokens, d.view.prompts[1].cached_tokens) == (int(promised), 0)
        assert ("volatile" in d.row(2) + d.row(3), "#1, fixed" in d.row(3)) == (False, True)
        await d.press("home", "down", "R")
        assert "#1 is sent again, fixed, as #4" in d.text("#hints")
        await d.press("home", "R")
        assert "no automatic fix" in d.text("#hints")


async def test_findings_rank_the_causes_as_analyze_does_and_list_their_prompts(dashboard):
    async with dashboard(sample("clock_first"), no_model=True) as d:
        await d.play_all()
        await d.press("d")
        [finding] = report(sample_path("clock_first"))["findings"]
        assert re.search(
            rf"volatile value +{finding['lost_tokens']:,} +\d+% +11 +{finding['saved_tokens']:,} tokens",
            d.text("#findings"),
        )
        assert f"0.0% → {finding['hit_rate_after_fix']:.1%}" in d.words("#detail")
        assert "pool filled" in d.text("#plots")
        await d.press("enter")
        assert d.listed() == list(range(1, 12))


async def test_a_healthy_log_has_no_findings_and_no_causes(dashboard):
    async with dashboard(sample("support_bot"), no_model=True) as d:
        await d.play_all()
        assert re.search(r"It is the same as #\d+ up to token \d+, where its new text begins", d.words("#detail"))
        await d.press("d")
        assert "Nothing to fix so far" in d.text("#findings")


async def test_typing_and_editing_preview_the_blocks_that_would_match(dashboard):
    async with dashboard(no_model=True) as d:
        await d.press("i")
        await d.paste(LONG)
        assert re.search(r"□+·? 0/\d+ would match", d.text("Composer"))
        await d.press("enter")
        await d.paste(LONG[:200])
        matched = int(re.search(r"■+[□·]* (\d+)/\d+ would match", d.text("Composer"))[1])
        assert d.cells().count("▐") == matched
        await d.press("tab", "x")
        assert " 0/" in d.text("Composer")
        await d.press("backspace", "enter", "escape")
        assert d.view.prompts[1].cached_tokens == 16 * matched
        await d.press("e")
        assert re.search(r"■+[□·]* [1-9]/\d would match", d.text())
        await d.press("X")
        await d.pilot.pause(0.2)
        assert re.search(r" 0/\d would match", d.text())


async def test_a_paused_picture_holds_while_events_arrive_and_steps_both_ways(dashboard):
    async with dashboard(sample("support_bot")) as d:
        await d.step(6, seconds=0.25)
        await d.press("space")
        panels = lambda: [d.text(name) for name in ("#prompts", "#blocks", "#lru", "#detail")]  # noqa: E731
        paused = panels()
        await d.step(40, seconds=0.25)
        assert panels() == paused
        assert "paused" in d.text("#header")
        assert re.search(r"[1-9]\d* events back, .* ago", d.text("#timeline"))
        await d.press("left")
        before = panels()
        await d.press("right", "right", "right", "comma", "comma", "comma")
        assert panels() == before != paused
        await d.press("right_square_bracket", "right_square_bracket")
        assert d.listed() == [0, 1, 2]
        await d.press("left_square_bracket", "left_square_bracket")
        assert d.listed() == [0]
        await d.press("f")
        assert (d.listed(), "live" in d.text("#header")) == (list(d.view.prompts), True)


async def test_the_mouse_scrubs_the_timeline_and_scrolls_a_panel(dashboard):
    async with dashboard(demo_traffic(), (80, 24), no_model=True) as d:
        await d.play_all()
        await d.pilot.mouse_down("#prompts", offset=(d.app.screen.query_one("#prompts").size.width - 1, 1))
        await d.pilot.mouse_up("#prompts")
        assert d.listed()[0] == 0
        await d.pilot.mouse_down("#timeline", offset=(1, 0))
        assert "No prompt had come" in d.words("#prompts")
        await d.pilot.hover("#timeline", offset=(25, 0))
        await d.pilot.mouse_up("#timeline", offset=(25, 0))
        assert 12 <= d.listed()[-1] <= 17


async def test_from_a_miss_to_its_eviction_and_the_life_of_a_block(dashboard, evicting):
    async with dashboard(evicting, no_model=True, num_blocks=12) as d:
        await d.play_all()
        assert "eviction" in d.row(3)
        assert "were evicted by #2" in d.words("#detail")
        await d.press("b")
        assert "Here #2 evicts b2, which #3 needed later" in d.text("#hints")
        assert re.search(r"▸#2 evicted b2–b3", d.text("#events"))
        assert (d.listed(), "×" in d.text("#blocks")) == ([0, 1, 2], True)
        victim = r"Block b2, just evicted .* to make room for #2.* held .* #2 stores in it: .* 2 of prompt #0"
        assert re.search(victim, d.words("#detail"))
        await d.press("left")
        await d.click("#blocks", "b2 ")
        assert re.search(r"Block b2 .* computed by #0 hit never age .* evicted \d+ s later, by #2", d.words("#detail"))
        await d.press("f")
        await d.click("#blocks", "b2 ")
        assert re.search(r"before #0's block .* evicted by #2", d.words("#detail"))
        await d.press("b")
        assert "Here #2 evicts b2" in d.text("#hints")
        await d.press("escape", "home", "b")
        assert "missed nothing that was evicted" in d.text("#hints")


async def test_the_tree_shows_shared_runs_their_hits_and_their_forks(dashboard, tmp_path):
    tails = [Writer(at).text(4) for at in (5, 6, 7)]
    async with dashboard(log_of(tmp_path, *(f"{LONG} {tail}" for tail in tails)), no_model=True) as d:
        await d.play_all()
        await d.press("t", "down", "down")
        shared = d.view.prompts[1].cached_tokens // 16
        assert re.search(rf"tenant public.*\n│▸ +{shared} +· +2 +└─ {LONG[:20]}.* → 3 branches", d.text("#tree"))
        assert len(re.findall(r"· +0 +[├└]─", d.text("#tree"))) == 3
        assert "2 hits; idle forks to" in d.words("#detail")
        assert all(re.search(f"─ ….{{,40}}{tail[:8]}", d.text("#tree")) for tail in tails)
        await d.press("enter")
        assert "├─" not in d.text("#tree")
        await d.press("enter", "left_square_bracket", "left_square_bracket")
        assert "0 forks" in d.text("#tree")


async def test_search_filters_and_sorting(dashboard):
    async with dashboard(demo_traffic(), no_model=True, num_blocks=200) as d:
        await d.play_all()
        for query, expected in (
            ("tenant:glo", [9, 10]),
            ("cause:clock", [3, 4, 25, 26]),
            ("PORTUGAL state:done", [6]),
        ):
            await d.press("escape", "slash")
            await d.paste(query)
            await d.press("enter")
            assert d.listed() == expected
        assert "? 1 found" in d.text("#blocks")
        await d.press("n")
        assert "ugal" in d.words("#detail")
        await d.press("escape")
        assert re.search(r"^│. ?1 b", d.text("#lru").splitlines()[1])
        await d.press("escape", "slash", "z", "q", "enter")
        assert "No prompt matches" in d.text("#prompts")
        await d.press("escape", "s")
        assert ("by lost tokens" in d.text("#prompts"), set(d.listed()[:4])) == (True, {3, 4, 25, 26})


async def test_a_search_finds_text_that_a_block_edge_cuts(dashboard, tmp_path, tokenizer):
    across = tokenizer.decode(tokenizer.encode(LONG, add_special_tokens=False)[13:19])
    async with dashboard(log_of(tmp_path, LONG), no_model=True) as d:
        await d.play_all()
        await d.press("slash")
        await d.paste(across[:-1])
        # The keys come at once, so n is pressed before the line has closed and before the search has run.
        for key in (across[-1], "enter", "n"):
            d.app.post_message(events.Key(key, key if len(key) == 1 else None))
        await d.pilot.pause()
        await d.settle()
        assert ("Block b1 " in d.text("#detail"), "1 found" in d.text("#blocks")) == (True, True)


@pytest.mark.parametrize(("no_model", "query"), [(False, ""), (True, ""), (True, "Hello")])
async def test_an_export_analyzes_as_on_the_screen_and_overwrites_nothing(dashboard, tmp_path, no_model, query):
    out, log = tmp_path / "out.jsonl", demo_traffic()
    del log.requests[:17], log.requests[5:]
    async with dashboard(log, (300, 24), no_model=no_model, num_blocks=40) as d:
        await d.play_all()
        await d.press("i", *"Hello", "enter", "escape")
        await d.play_all()
        d.app.screen.state.find(query)
        await d.settle()
        listed, said = d.app.screen.state.prompts.listed, []
        for _ in range(2):
            await d.press("w", "backspace")
            await d.paste(str(out))
            await d.press("enter")
            said.append(d.text())
    assert "exists" in said[1]
    options = shlex.split(re.search("Run: prefix-inspect analyze (.*)", said[0])[1])
    summary = json.loads(cli("analyze", *options, "--json").stdout)
    assert summary["prompt_tokens"] == sum(prompt.num_tokens for prompt in listed)
    assert (summary["cached_tokens"], summary["num_blocks"]) == (sum(prompt.cached_tokens for prompt in listed), 40)
    assert stat.S_IMODE(out.stat().st_mode) == 0o600


async def test_the_palette_runs_commands_and_offers_this_runs_tenants(dashboard):
    async with dashboard(demo_traffic(), no_model=True) as d:
        await d.play_all()
        for words in ("tenant globex", "light and dark"):
            await d.press("colon")
            await d.paste(words)
            while d.text().count(words.split()[-1]) < 2 or "Step back" in d.text():
                await d.pilot.pause(0.05)
            await d.press("enter")
        assert (d.listed(), d.app.current_theme.dark) == ([9, 10], False)


async def test_without_a_model_a_trace_hits_as_analyze_predicts(dashboard, tmp_path):
    rng = Writer().rng
    records = [
        {"input_length": 512 * 4 + 7, "hash_ids": [0, n, n + 10, n + 20, 99]} for n in rng.choices(range(1, 9), k=30)
    ]
    path = write_lines(tmp_path / "trace.jsonl", records)
    async with dashboard(read_logs([str(path)]), no_model=True, block_size=512, num_blocks=14) as d:
        await d.play_all()
        assert d.view.cached_tokens == report(path, "--num-blocks", 14)["cached_tokens"]
        assert ("no model" in d.text("#header"), "hash 0" in d.text("#detail")) == (True, True)
        await d.press("e")
        assert "no text to edit" in d.text("#hints")


@pytest.mark.parametrize("size", [(80, 24), (240, 70)])
async def test_hostile_text_keeps_every_frame_straight_in_every_view(dashboard, tmp_path, size, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    text = "日本語のテキスト👩‍👩‍👧🎉[bold]\x1b[2J\u202e" * 6
    records = [{"prompt": f"{at}:00\n{text}{LONG}", "cache_salt": "[red]日本語テナント"} for at in range(3)]
    log = read_logs([str(write_lines(tmp_path / "log.jsonl", records))])
    async with dashboard(log, size, no_model=True, num_blocks=99) as d:
        await d.play_all()
        for keys in (
            ["up"],
            ["t", "down", "down"],
            ["d"],
            ["o"],
            ["a"],
            ["escape"],
            ["D"],
            ["z"],
            ["escape"],
            ["escape", "slash", "[", "enter"],
            ["n"],
            ["left"],
        ):
            await d.press(*keys)
            strips = d.app.screen._compositor.render_strips()
            assert {sum(segment.cell_length for segment in strip) for strip in strips} == {size[0]}
            assert not set(d.text()) & set("\x1b\u202e\ufffd")
            colours = {s.style.color.triplet for strip in strips for s in strip if s.style and s.style.color}
            assert all(len(set(colour)) == 1 for colour in colours if colour)


async def test_a_row_has_the_number_that_explain_takes_and_a_typed_prompt_the_next(dashboard, tmp_path):
    records = [{"prompt": f"{LONG} {word}", "timestamp": time} for word, time in (("Late", 9), ("Early", 1))]
    path = write_lines(tmp_path / "log.jsonl", ["broken", *records])
    async with dashboard(read_logs([str(path)]), no_model=True) as d:
        await d.play_all()
        await d.press("i", "a", "enter", "escape", "home", "down")
        assert d.listed() == [1, 0, 2]
        assert "It is the same as #1" in d.words("#detail")
        assert "It parts from #1" in cli("explain", path, 0).stdout


async def test_an_early_break_is_flagged(dashboard, tmp_path):
    opening, rest = Writer(2).text(3), Writer(3).text(20)
    log = log_of(tmp_path, *(f"{opening}\nTime: 10:0{at}\n{rest}" for at in range(3)))
    async with dashboard(log, no_model=True) as d:
        await d.play_all()
        assert (" » " in d.row(2), "volatile" in d.row(2), "early break" in d.text("#detail")) == (True, True, True)


async def test_a_radix_cache_shows_its_blocks_and_evictions(dashboard, evicting):
    async with dashboard(evicting, no_model=True, cache="radix", num_blocks=12) as d:
        await d.play_all()
        assert ("radix" in d.text("#header"), "eviction" in d.row(3), "(estimate)" in d.text("#lru")) == (True,) * 3
        await d.press("b")
        assert re.search(r"#2 evicted b0–b3", d.text("#events"))


async def test_a_partial_hit_with_no_finding_says_why_the_rest_was_computed(dashboard, tmp_path):
    prompts = [[*range(64)], [*range(64)], [*range(70)], [*range(64), *range(500, 540)]]
    path = write_lines(tmp_path / "log.jsonl", [{"prompt_token_ids": ids} for ids in prompts])
    async with dashboard(read_logs([str(path)]), no_model=True) as d:
        await d.play_all()
        notes = [re.search(r"(first seen|last token|new text|)│$", d.row(number))[1] for number in range(4)]
        assert notes == ["first seen", "last token", "", "new text"]
