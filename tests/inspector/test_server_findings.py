"""The losses of hybrid models, busy servers and slots: their lines in the ledger, their findings and their fixes."""

import re

import pytest

from engine.defaults import DEFAULT_MODEL
from tests.harness import DATA, cli, per_request, read_lines, report, write_lines

WINDOW = ["--kv-groups", "window:128,full", "--block-size", 64]
MAMBA = ["--kv-groups", "mamba,mamba,mamba,full", "--block-size", 576]
ONE_SLOT = ["--cache", "llama.cpp", "--slots", 1, "--cache-ram", 0]
PREFIX = list(range(2000))


def run(start, length):
    return list(range(start, start + length))


def log_of(folder, prompts):
    return write_lines(folder / "log.jsonl", [{"prompt_token_ids": ids} for ids in prompts])


def chats(folder, users, turns, system=(1, 2, 3), reply=100):
    """They take turns. Each repeats its last reply."""
    histories, records = [list(system) for _ in range(users)], []
    for turn in range(turns):
        for user, history in enumerate(histories):
            start = 10_000 + 100_000 * user + 2000 * turn
            history += run(start, 200)
            records.append({"prompt_token_ids": history[:], "output_token_ids": run(start + 1000, reply)})
            history += run(start + 1000, reply)
    return write_lines(folder / "log.jsonl", records)


def of_kind(summary, kind):
    [finding] = [finding for finding in summary["findings"] if finding["kind"] == kind]
    return finding


@pytest.mark.parametrize(("options", "hit"), [(WINDOW, 1984), (MAMBA, 1728)])
def test_a_shared_prefix_pays_from_its_third_use(options, hit, tmp_path):
    prompts = [PREFIX + run(10_000 * n, 700) for n in range(1, 5)]
    lines = per_request(tmp_path, log := log_of(tmp_path, prompts), *options)
    assert [line["cached_tokens"] for line in lines] == [0, 0, hit, hit]
    assert (lines[1]["cause"], lines[1]["uncached_tokens"]["not_kept"]) == ("not_kept", hit)
    finding = of_kind(report(log, *options), "not_kept")
    assert (finding["lost_tokens"], finding["saved_tokens"]) == (hit, pytest.approx(hit, abs=1))
    assert "third use" in finding["title"]


def test_the_warm_up_that_is_advised_gives_the_rate_that_is_promised(tmp_path):
    prompts = [PREFIX + run(10_000 * n, 700) for n in range(1, 5)]
    finding = of_kind(report(log_of(tmp_path, prompts), *MAMBA), "not_kept")
    assert "by itself first" in finding["advice"]
    assert report(log_of(tmp_path, [PREFIX[:1729], *prompts]), *MAMBA)["hit_rate"] == finding["hit_rate_after_fix"]


def test_a_window_model_computes_the_last_reply_again(tmp_path):
    finding = of_kind(report(log := chats(tmp_path, 2, 4, reply=700), *WINDOW, "--num-blocks", 400), "not_kept")
    assert (finding["where"], finding["requests"]) == ("the last reply", 6)
    assert "--disable-hybrid-kv-cache-manager" in finding["advice"]
    assert finding["hit_rate_after_fix"] == report(log, "--block-size", 64, "--num-blocks", 200)["hit_rate"]


@pytest.mark.parametrize("groups", ["window:128", "mamba"])
def test_a_model_with_no_full_attention_never_learns_of_a_shared_prefix(groups, tmp_path):
    log = log_of(tmp_path, [PREFIX + run(10_000 * n, 700) for n in range(1, 5)])
    summary = report(log, "--kv-groups", groups, "--block-size", 64)
    assert (summary["cached_tokens"], summary["uncached_tokens"]["not_kept"]) == (0, 3 * 1984)
    assert "third use" not in of_kind(summary, "not_kept")["title"]


def test_eviction_is_told_from_what_was_never_kept(tmp_path):
    first, other = run(0, 1000), run(5000, 1500)
    last = per_request(tmp_path, log_of(tmp_path, [first, other, first]), *WINDOW, "--num-blocks", 48)[-1]
    assert (last["cause"], last["evicted_by"], last["uncached_tokens"]["evicted"]) == ("eviction", 1, 960)
    assert "not_kept" not in last["uncached_tokens"]


def test_a_block_that_is_too_large_for_the_prompts(tmp_path):
    log = log_of(tmp_path, [run(0, 1100) + run(10_000 * n, 20) for n in range(1, 9)])
    finding = of_kind(report(log, *MAMBA), "short_prefix")
    assert finding["lost_tokens"] == 7 * (1100 - 576)
    assert finding["hit_rate_after_fix"] == report(log, *MAMBA[:2], "--block-size", 288)["hit_rate"]
    assert not report(log, *WINDOW)["findings"]


def test_preemption_is_a_finding_and_the_advised_pool_ends_it():
    options = [DATA / "scheduler" / "busy_preemption.jsonl.gz", "--block-size", 64, "--step-ms", 20, "--num-blocks"]
    summary = report(*options, 150)
    finding = of_kind(summary, "preemption")
    assert finding["lost_tokens"] == summary["recomputed_tokens"] > 0
    fixed = report(*options, re.search(r"([\d,]+) blocks", finding["advice"])[1].replace(",", ""))
    assert (fixed["preemptions"], fixed["hit_rate"]) == (0, finding["hit_rate_after_fix"])
    # The eviction's fix sets the same option, so only one of the two is in the plan.
    assert [one["saved_tokens"] for one in summary["findings"] if one["saved_tokens"]] == [
        summary["saved_tokens_after_all_fixes"]
    ]


def test_the_range_is_that_of_half_and_twice_the_step():
    options = [DATA / "scheduler" / "busy_mamba.jsonl.gz", *MAMBA, "--num-blocks", 130, "--step-ms"]
    half, twice = (report(*options, step)["hit_rate"] for step in (10, 40))
    assert half != twice
    assert report(*options, 20)["step_ms_range"] == {"hit_rate_at_half": half, "hit_rate_at_twice": twice}
    assert f"{half:.1%} at 10 ms" in cli("analyze", *options, 20).stdout


def test_chats_overwrite_one_slot(tmp_path):
    lines = per_request(tmp_path, log := chats(tmp_path, 3, 4), *ONE_SLOT)
    assert (lines[3]["cause"], lines[3]["evicted_by"]) == ("slot_overwritten", 1)
    assert lines[3]["uncached_tokens"]["overwritten"] == 299
    summary = report(log, *ONE_SLOT)
    finding = of_kind(summary, "slot_overwritten")
    assert finding["advice"] == "Start llama-server with --cache-ram 8192."
    assert finding["hit_rate_after_fix"] == report(log, *ONE_SLOT[:4])["hit_rate"] > summary["hit_rate"]
    assert summary["size_for_95_percent"]["slots"] == 3


def test_a_long_system_prompt_draws_chats_into_one_slot_though_others_are_free(tmp_path):
    log = chats(tmp_path, 2, 6, system=PREFIX)
    finding = of_kind(report(log, "--cache", "llama.cpp"), "slot_overwritten")
    similarity = re.fullmatch(r"Start llama-server with (--slot-prompt-similarity) ([\d.]+)\.", finding["advice"])
    assert finding["hit_rate_after_fix"] == report(log, *similarity.groups())["hit_rate"]


def test_no_setting_is_advised_where_a_slot_each_would_cost_more_than_it_saves(tmp_path):
    finding = of_kind(report(chats(tmp_path, 2, 3, system=PREFIX), "--cache-ram", 0), "slot_overwritten")
    assert (finding["saved_tokens"], "None is advised" in finding["advice"]) == (None, True)


def test_one_slot_is_advised_where_the_ram_cache_can_then_keep_the_chats_apart(tmp_path):
    finding = of_kind(report(log := chats(tmp_path, 2, 3, system=PREFIX), "--cache", "llama.cpp"), "slot_overwritten")
    assert "--parallel 1 --slot-prompt-similarity 0. Fewer slots serve fewer" in finding["advice"]
    assert finding["hit_rate_after_fix"] == report(log, "--slots", 1, "--slot-prompt-similarity", 0)["hit_rate"]


def test_a_small_ram_cache_evicts(tmp_path):
    summary = report(log := chats(tmp_path, 6, 4), *ONE_SLOT[:4], "--cache-ram", 20)
    finding = of_kind(summary, "eviction")
    flag = re.search(r"(--cache-ram) (\d+)", finding["advice"]).groups()
    assert finding["hit_rate_after_fix"] == report(log, *ONE_SLOT[:4], *flag)["hit_rate"] > summary["hit_rate"]


def test_requests_that_turn_the_cache_off(tmp_path):
    records = read_lines(chats(tmp_path, 1, 5))
    on = report(write_lines(tmp_path / "on.jsonl", records), *ONE_SLOT)
    off = report(write_lines(tmp_path / "off.jsonl", [{**one, "cache_prompt": False} for one in records]), *ONE_SLOT)
    assert [(one["kind"], one["hit_rate_after_fix"]) for one in off["findings"]] == [("cache_off", on["hit_rate"])]


def test_a_trimmed_chat_is_also_replayed_with_cache_reuse(tmp_path):
    turns = [{"role": ("user", "assistant")[n % 2], "content": f"Turn {n}: " + f"word{n} " * 90} for n in range(31)]
    system = [{"role": "system", "content": "Be brief."}]
    log = write_lines(tmp_path / "log.jsonl", [{"messages": system + turns[:n][-7:]} for n in range(1, 32, 2)])
    rate = report(log, *ONE_SLOT, "--cache-reuse", 256)["hit_rate"]
    assert f"--cache-reuse 256 gives {rate:.1%}" in " ".join(cli("analyze", log, *ONE_SLOT).stdout.split())


def test_window_layers_are_not_cached_whole_for_a_model_that_has_no_other(tmp_path):
    finding = of_kind(report(chats(tmp_path, 2, 4, reply=700), "--kv-groups", "window:128"), "not_kept")
    assert "--disable-hybrid-kv-cache-manager" not in finding["advice"]


def test_the_size_that_a_refusal_advises_takes_every_prompt(tmp_path):
    log = log_of(tmp_path, [run(0, 100), run(0, 200), run(0, 900)])
    result = cli("analyze", log, "--num-blocks", 2)
    assert report(log, *re.search(r"(--num-blocks) (\d+)", result.stderr).groups())["requests"] == 3


@pytest.mark.parametrize("options", [WINDOW, MAMBA, ONE_SLOT], ids=["window", "mamba", "slots"])
def test_routers_and_every_report_work_on_these_caches(options, tmp_path):
    log, options = chats(tmp_path, 3, 8), [*options, "--replicas", 4]
    rates = {router["router"]: router["hit_rate"] for router in report(log, *options)["routers"]}
    assert rates["sticky"] == report(log, *options, "--router", "sticky")["hit_rate"] > rates["round-robin"]
    assert "Cache size" in cli("analyze", log, *options, "--html", tmp_path / "page.html").stdout
    assert "by the rules of" in (tmp_path / "page.html").read_text()
    assert "Cause" in cli("explain", log, 10, *options).stdout


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--kv-groups", "window"], "is no KV group"),
        (["--kv-groups", "mamba,full"], "Pass the --block-size"),
        (["--cache", "radix", *WINDOW], "follows the rules of vLLM"),
        (["--cache", "vllm", "--slots", 2], "is a setting of llama-server"),
        (["--slots", 2, "--block-size", 16], "has no blocks"),
        (["--step-ms", 20], "needs a log with timestamps"),
        (["--kv-cache-dtype", "fp8"], "Pass that --model"),
        (["--model", DEFAULT_MODEL, "--tensor-parallel-size", 2], "3 KV heads"),
        (["--model", DEFAULT_MODEL, "--kv-cache-dtype", "fp8_ds_mla"], "latent attention"),
        (["--cache-memory", 20], "with a unit"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, words, tmp_path):
    result = cli("analyze", log_of(tmp_path, [PREFIX]), *options)
    assert result.exit_code == 2
    assert words in result.stderr


@pytest.mark.parametrize("cache", ["vllm", "radix"])
def test_no_cache_size_wins_back_what_a_reset_lost(cache, tmp_path):
    records = [
        {"prompt_token_ids": PREFIX + [9000 + n] * 50, "proxy_log": 1, "cache_cleared": n == 2} for n in range(4)
    ]
    summary = report(write_lines(tmp_path / "log.jsonl", records), "--cache", cache)
    assert summary["uncached_tokens"]["cleared"] == len(PREFIX) - len(PREFIX) % summary["block_size"]
    assert summary["hit_rate_ceiling"] == summary["capacity_curve"][-1]["hit_rate"] == summary["hit_rate"]


def test_a_request_that_runs_through_a_reset_does_not_bring_its_blocks_back(tmp_path):
    records = [
        {"prompt_token_ids": PREFIX, "output_token_ids": [7] * 40, "timestamp": 0, "cache_cleared": False},
        {"prompt_token_ids": [1] * 50, "timestamp": 0.05, "cache_cleared": True},
        {"prompt_token_ids": [*PREFIX, 5], "timestamp": 5, "cache_cleared": False},
    ]
    log = write_lines(tmp_path / "log.jsonl", [record | {"proxy_log": 1} for record in records])
    for size in ([], ["--num-blocks", 1000]):
        assert report(log, "--step-ms", 20, *size)["cached_tokens"] == 0
