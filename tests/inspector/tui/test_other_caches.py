"""The dashboard on a hybrid model's groups, on llama-server's slots, and on a hosted cache."""

import re

from inspector.logs.reader import read_logs
from tests.harness import DATA, report, write_lines


def log_of(folder, prompts):
    return read_logs([str(write_lines(folder / "log.jsonl", [{"prompt_token_ids": ids} for ids in prompts]))])


async def test_each_group_has_its_glyph_and_a_prefix_that_was_not_kept_is_named(dashboard, tmp_path):
    log = log_of(tmp_path, [[*range(100), *[n] * 60] for n in (1, 2, 3)])
    server = {"kv_groups": "window:16,mamba,full", "block_size": 16, "num_blocks": 80}
    async with dashboard(log, no_model=True, server=server) as d:
        await d.play_all()
        assert set("▪▫◆") <= set(d.cells())
        assert ["not kept" in d.row(number) for number in range(3)] == [False, True, False]


async def test_slots_take_the_place_of_the_block_map(dashboard, tmp_path):
    first, second = list(range(200)), list(range(1000, 1100))
    log = log_of(tmp_path, [first, second, [*first, 5]])
    async with dashboard(log, no_model=True, server={"slots": 1, "cache_ram": 0}) as d:
        await d.play_all()
        assert re.search(r"slot 0 +■+ +201 #2", d.text())
        assert "─ Slots (no RAM cache) ─" in d.text()
        assert "Eviction order" not in d.text()
        assert ("slot" in d.row(2), "#1" in d.words("#detail")) == (True, True)
        assert "Press b to rewind to that request" in d.words("#detail")
        await d.press("b")
        assert "Here #1 has overwritten what #2 needed later" in d.text("#hints")
        assert re.search(r"▸slot 0 +■+ +100 #1", d.text())
        await d.press("b")
        assert "missed nothing that was overwritten" in d.text("#hints")


async def test_the_engine_says_that_it_keeps_whole_windows(dashboard, window_model):
    async with dashboard(model=window_model) as d:
        assert "keeps all their blocks" in d.words("#banner")


async def test_an_export_of_hosted_calls_keeps_their_breakpoints(dashboard, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with dashboard(read_logs(["sample:misplaced_mark"]), no_model=True, server={"cache": "anthropic"}) as d:
        await d.play_all()
        await d.press("w", "enter")
    assert "on a block that changes" in report(tmp_path)["findings"][0]["title"]


async def test_a_hosted_cache_shows_the_providers_tokens_and_the_prices_of_analyze(dashboard):
    log = read_logs([str(DATA / "sdk-agent/no_breakpoints.jsonl.gz")])
    async with dashboard(log, no_model=True, server={"cache": "anthropic"}) as d:
        await d.play_all()
        assert ("breakpoint" in d.row(19), "Parts of #19" in d.text(), "queued" in d.text()) == (True, True, False)
        await d.press("D")
        shared, whole = re.search(r"Shared start: ([\d,]+) tokens. #19 hit 0 of ([\d,]+)", d.text()).groups()
        assert 0.85 < int(shared.replace(",", "")) / int(whole.replace(",", "")) <= 1
        await d.press("escape", "d")
        assert re.search(r"1 breakpoint +125,570 .* \$0.33, for 88.4% hit", d.text())
        await d.press("a")
        assert "0.0% → 88.4%" in d.text()
