"""The screen for hosted caches, on whole prompts and on usage alone."""

import re

from msgspec.structs import replace

from inspector.logs.reader import read_logs
from inspector.view import cache
from tests.harness import write_lines

CLAUDE = {"cache": "anthropic"}


def usage_log(folder, calls):
    """Each call is its session, second, read and write."""
    records = [
        {
            "session_id": session,
            "timestamp": 1_772_442_000 + second,
            "response": {
                "type": "message",
                "model": "claude-sonnet-4-6",
                "usage": {"input_tokens": 3, "cache_read_input_tokens": read, "cache_creation_input_tokens": written},
            },
        }
        for session, second, read, written in calls
    ]
    log = read_logs([str(write_lines(folder / "log.jsonl", records))])
    return replace(log, requests=list(log.all_requests()), promptless=[])


async def test_the_sample_shows_its_breaks_their_price_and_their_diff(dashboard):
    async with dashboard(read_logs(["sample:coding_agent"]), (80, 24), no_model=True, server=CLAUDE) as d:
        await d.step(22, seconds=1)
        assert all(one.cached_tokens == one.reported for one in d.view.reports())
        assert "input bill $0.29   with no breaks $0.19   ✕ 2 breaks cost $0.10" in d.text()
        assert re.search(r"A +19k ━+ +5:00 .*\n.*A\.1 +9850 ╌+ expired", d.text("#entries"))
        assert re.search(r"█ .* 6 tools.*\n.*█ .*◆ system", d.text("#parts"))
        await d.press("b")
        assert "A value changes in a tool's definition 16,495 tokens lost, for $0.057 extra" in d.words("#detail")
        await d.press("D")
        assert "ferry-web" in d.text("#diff")
        await d.press("escape", "b", "m")
        assert d.listed() == [13, 17]
        assert "12 minutes after #12. That entry lived 5 minutes" in d.words("#detail")
        await d.press("escape", "home", "pagedown", "enter")
        assert (d.listed(), "in conversation A.1   4 calls" in d.text()) == ([5, 6, 7, 8], True)
        await d.press("escape", "t", "a")
        await d.press("left", "down", "left")
        assert re.search(r"\[1 hour\].*\n.*\[none\]", d.text())
        assert "78.3% → 0.0%" in d.text()
        assert not re.search("block|evict", " ".join(key.help for key in d.app.screen.usable_keys))


async def test_usage_alone_counts_down_and_prices_a_pause(dashboard, tmp_path):
    calls = [("a", 0, 0, 50_000), ("b", 10, 0, 9000), ("a", 20, 50_000, 1000), ("a", 620, 0, 52_000)]
    async with dashboard(usage_log(tmp_path, calls), no_model=True, server={"prices": "3,0.3,3.75"}) as d:
        await d.step(2, seconds=1)
        await d.step(1, seconds=0.25)
        d.app.screen.sync()
        # A quarter of the pause has played.
        assert re.search(r"A +51k ━+╌+ +2:30.*\n.*B +9000 ━+╌+ +2:20", d.text("#entries"))
        await d.play_all()
        assert "✕ +$0.18 Entries expire in idle gaps" in d.row(3)
        assert "51,003 written again ▒ 997 new, written" in d.words("#parts")
        await d.press("D")
        assert "no prompt text" in d.text()
        assert "#2 left 51,000 tokens, and #3 read 0. They are 10 minutes apart." in d.text()
        await d.press("a")
        await d.press("left")
        assert "cost $0.44 → $0.40" in d.words("#replay")


async def test_the_bill_keeps_the_calls_and_breaks_that_the_list_has_dropped(dashboard, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "KEPT_PROMPTS", 3)
    calls = [("a", 0, 0, 50_000), *(("a", 600 + at, 50_000 if at else 0, 0 if at else 50_000) for at in range(6))]
    async with dashboard(usage_log(tmp_path, calls), no_model=True, server={"prices": "3,0.3,3.75"}) as d:
        for _ in calls:
            await d.step(1, seconds=1)
        assert d.listed() == [4, 5, 6]
        assert "input bill $0.45   with no breaks $0.28   ✕ 1 break cost $0.17" in d.text()
