"""Cost, time and groups, and two logs side by side."""

import json

import pytest

import inspector
from tests.harness import cli, read_lines, report, write_lines
from tests.traffic import Writer, system, user

PREFIX, START = list(range(1600)), 1_780_000_000


def ids(number, shared=True):
    return (PREFIX if shared else [10**6 + number, *PREFIX[1:]]) + [10**5 + number] * 400


def log_of(folder, records, name="log.jsonl"):
    return write_lines(folder / name, records)


def test_one_command_names_the_model_the_hour_the_line_the_cost_and_the_saving(tmp_path):
    shown = cli("analyze", "sample:week", "--html", tmp_path / "page.html").stdout
    first_screen = " ".join(" ".join(shown.splitlines()[:24]).split())
    facts = ("On claude-sonnet-4-6", "since Thu 2026-03-05 14:00 UTC", "release 2.14.0", "Current time: 2026-03-05")
    for text in (first_screen, (tmp_path / "page.html").read_text()):
        assert [fact for fact in (*facts, "It has cost $2.", " saved, ", "a month costs") if fact not in text] == []


def test_cost_at_given_prices_and_what_a_fix_saves(tmp_path):
    log = log_of(tmp_path, [{"prompt_token_ids": ids(n)} for n in range(4)])
    cost = report(log, "--prices", "2,0.5")["cost"]
    assert (cost["total"], cost["without_cache"]) == pytest.approx(((3200 * 2 + 4800 * 0.5) / 1e6, 8000 * 2 / 1e6))
    [finding] = inspector.analyze("sample:clock_first", prices=(2, 0.5)).findings
    assert finding.saved_cost == pytest.approx(finding.saved_tokens * 1.5 / 1e6, rel=0.05)
    assert [cli("analyze", log, "--prices", "2,0.5", "--fail-over-cost", most).exit_code for most in (2.21, 2.19)] == [
        0,
        1,
    ]


@pytest.mark.parametrize("prices", ["3", "3,15", "a,b", "3,-1", "nan,0", "1,0,2,3"])
def test_prices_that_cannot_be_meant(prices):
    result = cli("analyze", "sample:clock_first", "--prices", prices)
    assert (result.exit_code, "--prices" in result.stderr) == (2, True)


def test_listed_prices_count_reads_and_both_kinds_of_write(tmp_path):
    usage = {"input_tokens": 1000, "cache_read_input_tokens": 20_000, "cache_creation_input_tokens": 7000}
    row = {"model": "claude-sonnet-4-5", "usage": {**usage, "cache_creation": {"ephemeral_1h_input_tokens": 4000}}}
    assert report(log_of(tmp_path, [row]))["cost"]["total"] == pytest.approx(
        (1000 * 3 + 20_000 * 0.3 + 3000 * 3.75 + 4000 * 6) / 1e6
    )
    long = {"model": "claude-sonnet-4-5", "usage": {"input_tokens": 300_000, "cache_read_input_tokens": 0}}
    assert report(log_of(tmp_path, [long]))["cost"]["total"] == pytest.approx(300_000 * 6 / 1e6)


def test_an_unknown_model_and_one_that_runs_on_ones_own_server_get_no_price(tmp_path):
    for model in ("claude-unheard-of", "meta-llama/Llama-3.1-8B-Instruct", "gpt-oss-120b"):
        assert "cost" not in report(log := log_of(tmp_path, [{"model": model, "prompt_token_ids": ids(0)}]))
    assert "Pass --prices" in cli("analyze", log, "--fail-over-cost", 5).stderr
    cost = report(log_of(tmp_path, [{"model": model, "prompt_token_ids": ids(0)} for model in ("gpt-4o", "ours")]))[
        "cost"
    ]
    assert (cost["requests"], cost["unpriced_models"]) == (1, ["ours"])


def test_findings_rank_by_money_where_it_is_known(tmp_path):
    def clocked(model, sentences, value):
        rules = Writer(sentences).text(sentences)
        return [{"model": model, "messages": [system(f"{value.format(n)}\n{rules}"), user("Hi")]} for n in range(8)]

    findings = report(
        log_of(tmp_path, clocked("gpt-4o-mini", 60, "Time: 10:{:02}:00") + clocked("gpt-4o", 30, "Visit {}")),
        "--block-size",
        16,
    )["findings"]
    assert [finding["models"] for finding in findings] == [["gpt-4o"], ["gpt-4o-mini"]]
    assert findings[0]["lost_tokens"] < findings[1]["lost_tokens"]


def test_prefill_time_is_the_slope_of_first_token_times(tmp_path):
    records = [{"prompt_token_ids": ids(n, n > 5), "ttft_ms": 50 + (2000 if n <= 6 else 400) / 2} for n in range(12)]
    summary = report(log := log_of(tmp_path, records))
    assert summary["prefill"] == {"seconds": 8.0, "seconds_without_cache": 12.0, "tokens_per_second": 2000.0}
    assert "Prefill time about 8 seconds" in cli("analyze", log).stdout


def test_a_fault_begins_where_its_losses_do_and_not_at_a_stray_one(tmp_path):
    rules, records = Writer().text(20), []
    for hour in range(120):
        clock = f"Time: {hour // 24}:{hour % 24:02}:00\n" * (hour == 5 or hour >= 70)
        records.append(
            {
                "messages": [system(clock + rules), user("Hi")],
                "timestamp": START + 3600 * hour,
                "app_version": f"v{hour // 70}",
            }
        )
    summary = report(log_of(tmp_path, records))
    [finding] = summary["findings"]
    assert (finding["since"], finding["release"], finding["began_in_log"]) == ("2026-05-31T18:26:40+00:00", "v1", True)
    for key in ("requests", "prompt_tokens", "cached_tokens"):
        assert sum(bucket[key] for bucket in summary["timeline"]) == summary[key]
    assert [bucket["hit_rate"] > 0.5 for bucket in summary["timeline"]][15::20] == [True, False]


@pytest.mark.parametrize(("name", "key"), [("session", "session_id"), ("tenant", "user"), ("meta.team", None)])
def test_groups_share_one_cache_and_the_worst_comes_first(name, key, tmp_path):
    def record(number, group):
        return {"prompt_token_ids": ids(number, group != "ann"), **({key: group} if key else {"meta": {"team": group}})}

    log = log_of(tmp_path, [record(n, group) for n, group in enumerate(["cy", "cy", "bo", "ann", "ann", "ann"])])
    groups = [
        (group["key"], group["requests"], group["cached_tokens"]) for group in report(log, "--group-by", name)["groups"]
    ]
    assert groups == [("ann", 3, 0), ("cy", 2, 1600), ("bo", 1, 1600)]
    hidden = cli("analyze", log, "--group-by", name, "--redact", "--html", tmp_path / "page.html").stdout
    assert ("group 1" in hidden, " ann" in hidden, ">ann<" in (tmp_path / "page.html").read_text()) == (
        True,
        False,
        False,
    )


@pytest.mark.parametrize("has_prompts", [True, False])
def test_redacting_numbers_sessions_too(has_prompts, tmp_path):
    records = [
        {"session_id": "ann", "usage": {"prompt_tokens": 2000, "prompt_tokens_details": {"cached_tokens": cached}}}
        | ({"prompt_token_ids": ids(number)} if has_prompts else {})
        for number, cached in enumerate([0, 1600, 0])
    ]
    arguments = [log_of(tmp_path, records), "--per-request", tmp_path / "out"]
    for option, name in (([], "ann"), (["--redact"], "group 1")):
        drops = report(*arguments, *option).get("cache_drops", [])
        assert {line["session"] for line in [*read_lines(tmp_path / "out"), *drops]} == {name}
        assert has_prompts or drops


def test_a_field_that_no_record_has_is_refused():
    assert "No record has the field 'team'" in cli("analyze", "sample:tenants", "--group-by", "team").stderr


def test_two_logs_compare_by_the_request(tmp_path):
    before = log_of(tmp_path, [{"prompt_token_ids": ids(n)} for n in range(4)], "before")
    after = log_of(tmp_path, [{"prompt_token_ids": ids(n, False)} for n in range(10)], "after")
    result = json.loads(cli("compare", before, after, "--prices", "1,0", "--json").stdout)
    assert [result[side]["computed_tokens_per_request"] for side in ("before", "after")] == [800, 2000]
    assert (result["change"]["cost_per_request"], len(result["new_findings"]), result["gone_findings"]) == (
        0.0012,
        1,
        [],
    )
    assert "+150%" in cli("compare", before, after).stdout


def test_a_cached_count_is_the_servers_even_without_its_count_of_the_prompt(tmp_path):
    log = log_of(tmp_path, [{"prompt_token_ids": ids(n), "timestamp": START, "cached_tokens": 0} for n in range(4)])
    summary = report(log, "--prices", "1,0")
    assert [(bucket["hit_rate"], bucket["reported_hit_rate"]) for bucket in summary["timeline"]] == [(0.6, 0)]
    assert (summary["cost"]["total"], summary["cost"]["reported_requests"]) == (0.008, 4)


def test_a_call_whose_cost_is_unknown_does_not_count_as_free(tmp_path):
    rows = [{"model": "m", "usage": {"prompt_tokens": 1000, **cached}} for cached in ({"cached_tokens": 0}, {})]
    cost = report(log := log_of(tmp_path, rows), "--prices", "1,0")["cost"]
    assert (cost["requests"], cost["per_1000_requests"]) == (1, 1)
    assert cli("analyze", log, "--prices", "1,0", "--fail-over-cost", 0.75).exit_code == 1
