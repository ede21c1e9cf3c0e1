import colorsys
import re
from itertools import pairwise
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from rich.color import ColorSystem
from textual import events

from engine import events as ev
from inspector.logs.demo_traffic import CAPTIONS, demo_traffic
from inspector.logs.reader import read_logs
from inspector.logs.samples import sample_path
from inspector.tui.palette import THEMES, palette_of
from tests.harness import cli, write_lines

LONG = "Please tell me everything that you know about the history of the bicycle and of its many parts."


def first(count):
    """Three prompts with one prefix, two with a clock first, and so on."""
    log = demo_traffic()
    return replace(log, requests=log.requests[:count])


async def test_it_paints_before_the_model_and_shows_the_download(dashboard):
    async with dashboard(loaded=False) as d:
        assert "loading" in d.text("#header")
        d.source.batches.append(ev.Batch(0.0, 0, (ev.Loading("Downloading", 100_000_000, 269_000_000),)))
        await d.press("c")
        assert "Downloading: 100 of 269 MB" in d.text("#prompts")
        assert "still loading" in d.text("#hints")


@pytest.mark.parametrize("size", [(80, 24), (140, 40)])
async def test_the_first_prompts_show_hits_sharing_a_miss_and_an_eviction(dashboard, size):
    async with dashboard(first(8), size, captions=CAPTIONS) as d:
        await d.step(6, seconds=0.25)
        assert (d.cells().count("●2") or d.cells().count("▐2")) == 10
        assert "Watch the refcounts" in d.text("#banner")
        await d.play_all()
        await d.press("home")
        await d.press("right", "right_square_bracket", "right_curly_bracket")
        assert ("Your turn" in d.text("#banner"), "paused" in d.text("#header")) == (True, False)
        assert re.search(r"■+□·? +10/11 +[\d.,]+ ms Is delivery", d.row(1))
        assert re.search(r"! □+· +0/12 +[\d.,]+ ms How long .* (volatile value|clock)", d.row(3))
        assert re.search(r"[1-9]\d* evict", d.text("#header"))
        assert re.search(r"TTFT: hit [\d.,]+ ms, miss [\d.,]+ ms", d.text("#header"))
        for words in ("refcount", "Eviction order (1 is next)", "Events", "← rewind", "a what if", "? help", "q quit"):
            assert words in d.text()
        await d.press("r")
        assert (bool(d.view.active), "Your turn" in d.text("#banner")) == (True, True)


@pytest.mark.parametrize("theme", THEMES)
def test_with_256_colours_each_prefix_keeps_a_hue_of_its_own(theme):
    def hue(colour):
        hue, _, saturation = colorsys.rgb_to_hls(*colour.downgrade(ColorSystem.EIGHT_BIT).get_truecolor().normalized)
        assert saturation > 0.3
        return round(360 * hue)

    console = SimpleNamespace(color_system="256")
    prefixes = palette_of(SimpleNamespace(is_headless=False, console=console, current_theme=THEMES[theme])).prefixes
    for one in prefixes:
        assert all(abs(hue(style.bgcolor) - hue(one.ink.color)) <= 45 for style in (one.held, *one.idle))
    assert all(b - a >= 25 for a, b in pairwise(sorted(hue(one.idle[0].bgcolor) for one in prefixes)))


async def test_one_key_shows_only_leading_block_misses(dashboard):
    async with dashboard(first(6)) as d:
        await d.play_all()
        await d.press("m")
        assert d.listed() == [0, 3, 4]
        assert "Prompt #4: leading block missed" in d.text("#detail")
        await d.press("m")
        assert len(d.listed()) == 6


async def test_a_selected_prompt_lights_its_blocks_and_shows_its_text_and_reply(dashboard):
    async with dashboard(first(4)) as d:
        await d.play_all()
        await d.press("home", "down")
        detail = d.text("#detail")
        assert "Prompt #1" in detail
        assert re.search(r"b0 ■ <\|im_start\|>system⏎You are the support", detail)
        assert f"Reply {d.view.prompts[1].reply[:12]}" in detail
        assert d.cells().count("▐") == 12
        assert re.search(r"▐ *\d+ b9 ", d.text("#lru"))


async def test_a_prompts_evicted_blocks_are_no_longer_lit(dashboard):
    async with dashboard(first(5), num_blocks=16) as d:
        await d.play_all()
        await d.press("home")
        assert d.cells().count("▐") < 4
        assert re.search(r" - □ ", d.text("#detail"))


async def test_the_selection_holds_still_until_f_follows_again(dashboard):
    async with dashboard(first(4)) as d:
        await d.step(6, seconds=0.25)
        await d.press("home")
        await d.play_all()
        assert "Prompt #0" in d.text("#detail")
        await d.press("f")
        assert "Prompt #3" in d.text("#detail")


async def test_the_mouse_selects_prompts_blocks_and_events(dashboard):
    async with dashboard(first(3)) as d:
        await d.play_all()
        await d.pilot.click("#prompts", offset=(8, 3))
        assert "Prompt #1" in d.text("#detail")
        await d.click("#blocks", "b1 ")
        detail, content = d.text("#detail"), d.view.pool.blocks[1].content
        for words in ("Block b1", content.key.hex(), content.parent.hex(), "tokens 16 to 31", "2 times"):
            assert words in detail
        await d.press("tab", "home", "down")
        await d.pilot.click("#lru", offset=(8, 1))
        assert f"Block b{d.view.pool.eviction_order()[0]} " in d.text("#detail")
        assert re.search(r"; 1 of \d+ in line", d.text("#detail"))
        await d.pilot.click("#events", offset=(8, d.app.screen.query_one("#events").size.height - 2))
        assert "Prompt #2" in d.text("#detail")


async def test_the_keyboard_walks_the_map_and_shows_holders(dashboard):
    async with dashboard(first(2)) as d:
        await d.step(6, seconds=0.25)
        await d.press("tab", "tab", "right", "right")
        assert "Block b1" in d.text("#detail")
        assert "b1 is held by #0 #1" in d.text("#blocks")
        assert (d.row(0)[1], d.row(1)[1]) == ("▐", "▐")
        await d.press("escape")
        assert "Prompt #1" in d.text("#detail")


async def test_typing_for_a_tenant_resending_and_clearing(dashboard):
    async with dashboard() as d:
        for keys in (["enter"], ["tab", *"acme", "enter"]):
            await d.press("i")
            await d.paste(LONG)
            await d.press(*keys, "escape")
            await d.play_all()
        await d.press("r")
        await d.play_all()
        await d.press("c")
        assert " 0 cached" in d.text("#header")
        await d.press("r")
        await d.play_all()
        assert re.search(r"public +! .* first seen", d.row(0))
        assert re.search(r"acme +! .* isolation", d.row(1))
        assert re.search(r"acme +■■■", d.row(2))
        assert re.search(r"acme +! .* cleared", d.row(3))


async def test_no_quick_resend_is_dropped(dashboard):
    async with dashboard(first(1)) as d:
        await d.play_all()
        for _ in range(3):
            d.app.screen.action_resend()
        await d.settle()
        assert d.listed() == [0, 1, 2, 3]


async def test_letters_typed_in_the_prompt_line_are_not_commands(dashboard):
    async with dashboard() as d:
        await d.press("i", *"qcm", "space", "question_mark", "enter")
        assert d.request(0).prompt.messages[0]["content"] == "qcm ?"


async def test_editing_the_front_of_a_prompt_loses_its_hit(dashboard):
    async with dashboard(first(1), (80, 24)) as d:
        await d.play_all()
        await d.press("e")
        assert "You are the support assistant" in d.text()
        await d.press("X", "ctrl+s")
        await d.play_all()
        await d.press("tab", "z")
        assert "#1 «XYou» are the" in d.text("#detail")
        await d.press("escape", "escape")
        assert " 0/11" in d.row(1)
        await d.press("home", "e", "tab", "X", "ctrl+s")
        await d.play_all()
        assert "10/11" in d.row(2)
        await d.press("e", "escape")
        assert len(d.view.prompts) == 3


async def test_p_holds_the_log_and_cancel_frees_blocks(dashboard):
    async with dashboard(first(3)) as d:
        await d.press("p")
        await d.step(3, seconds=5)
        assert "log held, 2 to send" in d.text("#header")
        await d.press("x")
        assert "Cancelled." in d.text("#detail")
        assert " 0 in use" in d.text("#header")


async def test_bad_requests_are_explained_and_the_rest_play(dashboard, tmp_path):
    records = [{"prompt": " word" * 300}, "{broken", {"prompt": LONG, "temperature": "hot"}, {"prompt": LONG}]
    async with dashboard(read_logs([str(write_lines(tmp_path / "a.jsonl", records))]), num_blocks=8) as d:
        await d.play_all()
        assert "a.jsonl:2" in d.text("#banner")
        assert ("refused" in d.row(0), "refused" in d.row(1), " ms" in d.row(2)) == (True, True, True)
        await d.press("home")
        assert "--num-blocks 19" in d.text("#detail")


async def test_the_pool_grows_to_fit_a_log(dashboard):
    async with dashboard(read_logs([str(sample_path("support_bot"))]), num_blocks=2, fit_memory=True) as d:
        assert "39 blocks" in d.text("#header")


async def test_a_dead_engine_is_explained_and_the_picture_stays(dashboard):
    async with dashboard(first(2)) as d:
        await d.step(6, seconds=0.25)
        blocks = d.cells().replace("▐", " ")
        d.source.batches.append(ev.Batch(0.0, 0, (ev.Failed("The engine was killed [red]."),)))
        await d.press("r")
        assert "The engine was killed [red]." in d.text("#banner")
        assert "stopped" in d.text("#header")
        assert d.cells().replace("▐", " ") == blocks
        assert "10/11" in d.row(1)


async def test_an_unknown_model_is_explained(dashboard):
    async with dashboard(loaded=False, model="/no/such/folder") as d:
        while not d.view.failure:
            await d.pilot.pause(0.05)
        await d.settle()
        assert "neither a folder nor a model name" in d.text("#banner")


async def test_prompt_text_stays_text_and_survives_the_editor(dashboard, tmp_path):
    text = "[red]x[/]\x1b[2J\r\n日本語 " + LONG
    log = write_lines(tmp_path / "a.jsonl", [{"prompt": text, "cache_salt": "[b]\x1b"}])
    async with dashboard(read_logs([str(log)])) as d:
        await d.play_all()
        assert "[red]x[/]␛[2J␍⏎" in d.text("#detail")
        assert "\x1b" not in d.text()
        await d.press("e")
        assert "\x1b" not in d.text()
        await d.press("X", "ctrl+s")
        assert (d.request(1).prompt.text, d.request(1).salt) == ("X" + text, "[b]\x1b")


async def test_help_fits_a_small_screen_and_closes(dashboard):
    async with dashboard(size=(80, 24), loaded=False) as d:
        await d.press("question_mark")
        assert "clear the cache" in d.text()
        await d.press("end")
        await d.pilot.wait_for_scheduled_animations()
        assert "through time" in d.text()
        await d.press("escape")
        assert "Eviction order" in d.text()


def test_without_a_terminal_it_says_so():
    result = cli()
    assert result.exit_code == 2
    assert "needs a terminal" in result.stderr


async def test_events_keep_up_after_a_resize_and_hold_still_when_scrolled(dashboard):
    async with dashboard(first(4)) as d:
        await d.play_all()
        await d.pilot.resize_terminal(80, 24)
        await d.press("c")
        assert "cache cleared" in d.text("#events")
        d.app.screen.query_one("#events").scroll_by_user(0)
        await d.press("c")
        assert " ready" in d.text("#events")
        await d.press("f")
        assert "cache cleared" in d.text("#events")


async def test_a_paste_of_several_lines_opens_the_editor_whole(dashboard):
    async with dashboard() as d:
        await d.press("i")
        d.app.post_message(events.Paste("one\rtwo\rthree"))
        await d.pilot.pause()
        await d.press("S", "ctrl+s")
        messages = d.request(0).prompt.messages
        assert messages == ({"role": "system", "content": "S"}, {"role": "user", "content": "one\ntwo\nthree"})


async def test_the_tenant_named_public_is_the_public_one(dashboard):
    async with dashboard() as d:
        await d.press("i", "a", "tab", *"public", "enter")
        assert d.request(0).salt is None


async def test_the_map_zooms_out_to_show_a_large_pool_and_in_on_the_selected_block(dashboard):
    async with dashboard(first(1), (80, 24), no_model=True, num_blocks=100_000) as d:
        await d.play_all()
        assert (d.cells().count("▐"), d.cells().count("·")) == (11, 21)
        assert "11 cached, 99,989 free" in d.text("#header")
        await d.press("tab", "tab", "end")
        assert re.search(r"digit = refcount.* ▐·+ .*░ never hit ▒▓█ hit more .*1 cell = \d+ blocks", d.words("#blocks"))
        await d.press(*"+" * 5)
        assert ("Block b99999" in d.text("#detail"), "▐" in d.cells()) == (True, False)
        await d.press("home", "z", *"+" * 8)
        assert re.search(r"b1 ▪ LRU 10.*\n.*bicycle", d.cells())


async def test_the_map_takes_the_largest_cards_and_marks_each_hit_release_and_eviction(dashboard, monkeypatch):
    async with dashboard(first(6), (120, 36), no_model=True, num_blocks=32) as d:
        await d.play_all()
        await d.press("home", "tab", "tab", "z")
        assert "▐#0 b0→b1→b2→b3→b4→b5→5 gone " in d.text("#blocks")
        timeline = d.sender.watched.timeline
        moments = {type(timeline.entry(number).event): number + 1 for number in reversed(timeline.listed)}
        for event, card in (
            (ev.BlocksHit, r"▲b0 ● ref 2.*\n.You are the.*\n.*\n.*\n.#0 #1 +1/"),
            (ev.BlocksReleased, r"▼b0 ● ref 2.*\n.*\n.*\n.*\n.#1 #2"),
            (ev.BlocksEvicted, r"b\d+ × evicted"),
        ):
            d.app.screen.state.step_to(moments[event])
            assert re.search(card, d.cells().replace("│", ""))
        monkeypatch.setattr("inspector.tui.state.dashboard._FLASH_SECONDS", 1000)
        await d.press("f")
        assert "▼b0 " in d.cells()
        # A clock first begins a new prefix each time.
        assert [prompt.colour for prompt in d.view.prompts.values()] == [0, 0, 0, 1, 2, 0]


async def test_an_estimate_stays_marked(dashboard, tmp_path):
    log = write_lines(tmp_path / "a.jsonl", [{"input": LONG, "previous_response_id": "r1"}])
    async with dashboard(read_logs([str(log)]), (80, 24)) as d:
        await d.play_all()
        assert "0% (an estimate)" in d.text("#header")


async def test_a_hash_trace_plays_with_the_sharing_it_records(dashboard, tmp_path):
    records = [{"input_length": 70, "hash_ids": [1, 2, 3]}, {"input_length": 90, "hash_ids": [1, 4, 5]}]
    log = read_logs([str(write_lines(tmp_path / "a.jsonl", records))])
    async with dashboard(log) as d:
        await d.play_all()
        assert " 2/5" in d.row(1)


async def test_warnings_cover_no_panel_and_come_one_at_a_time(dashboard):
    async with dashboard(size=(80, 24), no_model=True) as d:
        for warning in ("First.", "Second.", "First."):
            d.sender.monitor.warn(warning)
        await d.settle()
        assert d.text("#banner").strip() == "First. (esc: 1 more)"
        assert "First." not in d.text("#panels")
        await d.press("escape")
        assert d.text("#banner").strip() == "Second. (esc closes)"
        await d.press("escape")
        assert "Second." not in d.text()
