"""The overview, the diff, what-if and the full screen; and that all panels tell one story."""

import re

from engine.text.chat import Chat
from inspector.config.settings import Settings
from inspector.logs.demo_traffic import demo_traffic
from inspector.logs.reader import read_logs
from inspector.logs.request import Request
from inspector.logs.samples import sample_path
from inspector.tui.keys import KEYS, Key, overriding
from inspector.tui.legend import LEGEND
from inspector.view.new_text import new_text
from tests.harness import report, write_lines
from tests.traffic import Writer, assistant, chat, system, user


def two_teams(tmp_path):
    """The second begins to send a clock with request 11."""
    write = Writer()
    openings = [write.text(8), write.text(8)]
    records = [
        chat(
            system(f"Time: 10:{at}:07\n" * (at % 2 and at > 10) + openings[at % 2]),
            user(write.question()),
            user=f"team{at % 2}",
        )
        for at in range(24)
    ]
    return write_lines(tmp_path / "log.jsonl", records)


async def test_the_overview_has_analyzes_figures_and_narrows_every_panel(dashboard, tmp_path):
    path = two_teams(tmp_path)
    faulty = report(path, "--group-by", "tenant", "--num-blocks", 200, "--prices", "3000,300")["groups"][0]
    async with dashboard(read_logs([str(path)]), no_model=True, num_blocks=200) as d:
        d.sender.watched.settings = Settings(prices="3000,300")
        await d.play_all()
        await d.press("o", "left")
        figures = (
            rf"{faulty['hit_rate']:.0%} +{faulty['prompt_tokens'] - faulty['cached_tokens']:,} +\${faulty['cost']:.2f}"
        )
        assert re.search(
            rf"▸user team1 +12 [■□]+ +{figures} +▲1 volatile value.*\n│ user team0 .* none", d.text("#overview")
        )
        await d.press("enter")
        assert d.listed() == list(range(1, 24, 2))
        assert f"hit rate {faulty['hit_rate']:.0%} in user team1" in d.text("#header")
        assert set(re.findall(r"^│.#(\d+)", d.text("#events"), re.MULTILINE)) <= set(map(str, d.listed()))
        await d.press("a")
        computed = f"{faulty['prompt_tokens'] - faulty['cached_tokens']:,}"
        assert f"tokens computed {computed} → {computed}" in d.words("#replay")
        await d.press("o", "down", "enter", "d")
        assert re.search("Findings in user team0.* Nothing to fix", d.words("#findings"))
        await d.press("escape", "escape", "o")
        line = next(line for line in d.text("#run").splitlines() if "▲1" in line)
        await d.pilot.click("#run", offset=(line.index("▲1"), d.text("#run").splitlines().index(line)))
        assert (d.listed()[-1], "Prompt #11" in d.text("#detail"), "paused" in d.text("#header")) == (11, True, True)


async def test_what_if_gives_what_analyze_does_on_the_pool_on_screen(dashboard, tmp_path):
    path = two_teams(tmp_path)
    async with dashboard(read_logs([str(path)]), (100, 30), no_model=True, num_blocks=12) as d:
        await d.play_all()
        now = report(path, "--num-blocks", 12)
        await d.press("d")
        assert f"{now['hit_rate']:.1%} → {now['findings'][0]['hit_rate_after_fix']:.1%}" in d.words("#detail")
        await d.press("a")
        assert f"{now['hit_rate']:.1%} → {now['findings'][0]['hit_rate_after_fix']:.1%}" in d.words("#replay")
        ticked = next(at for at, line in enumerate(d.text("#changes").splitlines()) if "[x]" in line)
        await d.press(*["down"] * (ticked - 1), "enter", "home", "right", "down", "right", "right")
        assert (
            f"→ {report(path, '--num-blocks', 24, '--block-size', 16, '--cache', 'radix')['hit_rate']:.1%}"
            in d.words("#replay")
        )
        await d.press("right")
        slots = report(path, "--cache", "llama.cpp", "--cache-ram", 0, "--ctx-size", 24 * 16)
        assert f"→ {slots['hit_rate']:.1%}" in d.words("#replay")
        await d.press("up", "left", "left", "left")
        assert "24 prompts would not fit" in d.words("#replay")


async def test_every_cause_on_a_row_is_among_the_findings_with_the_same_prompts(dashboard):
    async with dashboard(demo_traffic(), no_model=True) as d:
        await d.play_all()
        watched, on_rows = d.sender.watched, {}
        for prompt in d.view.prompts.values():
            for loss in watched.losses(prompt):
                on_rows.setdefault(loss.cause.name, []).append(prompt.id)
        assert len(on_rows) > 2
        for place in range(len(on_rows)):
            await d.press("escape", "d", "home", *["down"] * place)
            name, prompts = re.search(r"▸ *\d+ ([a-z ]+?) +[\d,]+ +\d+% +(\d+)", d.text("#findings")).groups()
            await d.press("enter")
            assert (d.listed(), int(prompts)) == (on_rows[name], len(on_rows[name]))
        # At a moment when the fault had not yet shown a pattern.
        await d.press("escape", "d", "home", "b", "d")
        assert "volatile value" in d.text("#findings")


async def test_the_diff_has_messages_block_edges_and_the_break_in_view(dashboard, tmp_path):
    lines = [Writer(at).text(1) for at in range(80)]
    talks = [chat(system("\n".join(lines)), user("\n".join([*lines, word, *lines]))) for word in ("apple", "pear")]
    log = read_logs([str(write_lines(tmp_path / "log.jsonl", [*talks, chat(user("Something else"))]))])
    async with dashboard(log, (80, 24), no_model=True, num_blocks=900) as d:
        await d.play_all()
        await d.press("number_sign", "1", "enter", "D")
        assert re.search(r"«▶apple».*│.*«▶pear»", d.text("#diff").replace("┊", ""))
        assert all(words in d.text("#diff") for words in ("Diff of #0 and #1", "more rows the same", "message 1: user"))
        await d.press("enter")
        assert (
            "«▶pe" in d.text("#diff"),
            "rows the same" in d.text("#diff"),
            "┊" in "".join(d.text("#diff").splitlines()[:-1]),
        ) == (True, False, True)
        await d.press("asterisk", "n")
        assert "Diff of #1 and #2" in d.text("#diff")
        await d.press("number_sign", "7", "enter")
        assert "#7 has not come yet" in d.text("#hints")


async def test_any_panel_takes_the_whole_screen_and_every_glyph_is_in_the_legend(dashboard):
    known = {glyph for glyphs in LEGEND.values() for one in glyphs for glyph in one.symbols}
    # Frames, arrows that name keys or a change, and punctuation.
    known |= set("╭╮╰╯│┃─├└←→↑↓…–")
    async with dashboard(demo_traffic(), (100, 30), no_model=True) as d:
        await d.play_all()
        for name in ("prompts", "detail", "blocks", "lru", "events"):
            await d.press("z" if name == "prompts" else "tab")
            assert d.app.screen.query_one(f"#{name}").region.size == d.app.screen.query_one("#panels").region.size
        for keys in (["escape"], ["o"], ["d"], ["a"], ["t"], ["D"], ["number_sign", *"27", "enter"], ["escape", "b"]):
            await d.press(*keys)
            assert {glyph for glyph in d.text() if not glyph.isascii()} <= known, keys
            if keys == ["d"]:
                assert "tokens follow changes whose fixes would save little." in d.words("#findings")
        assert not re.search(r"#\d+ .*…", d.text("#events"))


async def test_the_diff_of_a_next_turn_opens_at_what_it_adds_and_refused_prompts_are_told_of(dashboard, tmp_path):
    write = Writer()
    first = [system(write.text(5)), user(write.text(2))]
    talks = [chat(*first), chat(*first, assistant("Added " + write.text(12)), user("And?")), chat(user(write.text(99)))]
    log = read_logs([str(write_lines(tmp_path / "log.jsonl", talks))])
    async with dashboard(log, (80, 24), no_model=True, num_blocks=50) as d:
        await d.play_all()
        await d.press("number_sign", "1", "enter", "D")
        assert "message 2: assistant" in d.text("#diff")
        await d.press("a")
        assert "leave out 1 prompt that the server refused" in d.words("#replay")


def test_an_agents_row_says_what_its_turn_did():
    def row(*messages):
        return new_text(Request(Chat((system("Rules"), user("Fix the bug."), *messages))))

    output = user("<returncode>0</returncode>\n<output>\n3 passed in 0.1s\n</output>")
    assert row(assistant("I will test.\n```bash\npytest -q\n```"), output) == "pytest -q → 3 passed in 0.1s"
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "read", "arguments": '{"path":"a"}'}}]}
    assert row(call, {"role": "tool", "content": "import os"}) == 'read {"path": "a"} → import os'
    assert row(assistant("Done."), user("Thanks.\nBye")) == "Thanks."
    assert new_text(read_logs([str(sample_path("retrieval"))]).requests[0]).startswith("Question:")


def test_a_key_that_is_given_another_meaning_leaves_its_action_the_other_keys():
    keys = {key.action: key.label for key in overriding([Key("left,space", "back", "Lesson", "back")], KEYS)}
    assert (keys["step(-1)"], keys["step(1)"], "pause" in keys) == (",", "→", False)
