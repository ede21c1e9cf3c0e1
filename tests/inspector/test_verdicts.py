"""The verdict and the gates never say that all is well when the log says otherwise."""

import json

import pytest

from inspector.analysis.budget import Budget
from inspector.analysis.run import analyze_log
from inspector.config.settings import Settings
from inspector.view.findings import rank
from tests.harness import DATA, cli, read_lines, report, write_lines
from tests.traffic import Writer, chat, system, user

EXCHANGES = [DATA / "vllm_exchanges.jsonl", "--block-size", 32]


def gate(*arguments, code=0):
    result = cli("analyze", *arguments)
    assert result.exit_code == code, result.stderr
    return result.stderr


def questions(rules, sentences=1):
    w = Writer()
    return [chat(system(Writer(1).text(rules)), user(w.text(sentences))) for _ in range(30)]


def test_a_rate_that_the_prediction_does_not_explain_is_quoted_first():
    usages = [exchange["response"]["usage"] for exchange in read_lines(EXCHANGES[0])]
    total = sum(usage["prompt_tokens"] for usage in usages)
    rate = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages) / total
    summary = report(*EXCHANGES)
    assert (summary["reported"]["prompt_tokens"], summary["reported"]["hit_rate"]) == (total, round(rate, 6))
    assert summary["verdict"].startswith(f"The server reported {rate:.1%}, and our prediction")
    assert "Nothing to fix" not in summary["verdict"]
    assert f"The server reported {rate:.1%}, as predicted." in report(*EXCHANGES, "--num-blocks", 32)["verdict"]


def test_explain_and_the_dashboard_do_not_call_healthy_what_the_server_missed(tmp_path):
    usage = {"prompt_tokens_details": {"cached_tokens": 0}}
    log = write_lines(tmp_path / "log.jsonl", [{"request": b, "response": {"usage": usage}} for b in questions(9)])
    explained = cli("explain", log, 5).stdout
    assert ("The server differs" in explained, "Nothing to fix" in explained) == (True, False)
    analysis = analyze_log([str(log)], Settings(), Budget())
    ranking = rank(analysis.history.reports, analysis.setup, analysis.encoder, Settings(), {})
    assert "the server reports 0.0%" in ranking.conclusion.why_not_healthy(ranking.sums)


def test_a_skipped_record_rules_out_nothing_to_fix(tmp_path):
    log = write_lines(tmp_path / "log.jsonl", [*questions(20), {"messages": 7}])
    verdict = report(log)["verdict"]
    assert ("Nothing to fix" in verdict, "1 record was skipped" in verdict) == (False, True)


def test_a_model_name_for_each_request_rules_out_nothing_to_fix(tmp_path):
    def verdict(names):
        records = [{**body, "model": f"bot-{at % names}"} for at, body in enumerate(questions(20))]
        return report(write_lines(tmp_path / "log.jsonl", records))["verdict"]

    assert ("Nothing to fix" in verdict(30), "30 models or adapters" in verdict(30)) == (False, True)
    assert verdict(2).startswith("Nothing to fix")


def test_a_baseline_fails_if_only_the_servers_rate_fell(tmp_path):
    stored = report(*EXCHANGES)
    stored["reported"]["headline_hit_rate"] += 0.05
    (tmp_path / "baseline.json").write_text(json.dumps(stored))
    failed = gate(*EXCHANGES, "--baseline", tmp_path / "baseline.json", code=1)
    assert "Gate failed: The rate that the server reported is 37.37%, and the baseline's was 42.37%." in failed


def test_a_baseline_whose_reported_counts_are_of_the_first_release(tmp_path):
    stored = report(*EXCHANGES) | {"reported": {"requests": 22, "cached_tokens": 1312, "predicted_cached_tokens": 1312}}
    (tmp_path / "baseline.json").write_text(json.dumps(stored))
    assert "Gate failed" not in gate(*EXCHANGES, "--baseline", tmp_path / "baseline.json", "--tolerance", "5%")


def test_the_gate_on_the_servers_counts_fails_where_the_prediction_passes():
    summary = report(*EXCHANGES)
    between = f"{(summary['hit_rate'] + summary['reported']['hit_rate']) / 2:.4f}"
    assert "Gate failed: The rate that the server reported" in gate(*EXCHANGES, "--fail-under", between, code=1)
    assert "Gate failed" in gate(*EXCHANGES, "--fail-under-reported", between, code=1)
    assert "Gate passed" in gate(*EXCHANGES, "--fail-under-reported", "10%")


def test_the_gate_on_the_servers_counts_refuses_a_log_without_them():
    assert "has none" in gate("sample:support_bot", "--fail-under-reported", "10%", code=2)


@pytest.mark.parametrize(("options", "code"), [((), 1), (("--uncached-tolerance", "500%"), 0)])
def test_padding_that_keeps_the_rate_fails_the_baseline(options, code, tmp_path):
    baseline = report(write_lines(tmp_path / "old.jsonl", questions(20)))
    (tmp_path / "baseline.json").write_text(json.dumps(baseline))
    padded = write_lines(tmp_path / "new.jsonl", questions(150, 4))
    assert report(padded)["hit_rate"] > baseline["hit_rate"]
    said = gate(padded, "--baseline", tmp_path / "baseline.json", *options, code=code)
    assert f"Gate {'failed' if code else 'passed'}: A request has" in said


def test_a_larger_cache_shows_the_tokens_that_it_saves():
    options = [DATA / "cases" / "small_cache.jsonl.gz", "--chat-template", DATA / "cases" / "tools.jinja"]
    small = report(*options, "--num-blocks", 70)
    larger = report(*options, "--num-blocks", small["num_blocks_for_95_percent"])
    assert small["findings"][0]["saved_tokens"] == larger["cached_tokens"] - small["cached_tokens"]


@pytest.mark.parametrize(("others", "strays", "findings"), [(100, 1, 0), (10, 1, 1), (20, 2, 1)])
def test_one_stray_request_is_a_finding_only_where_it_shows_in_the_bill(others, strays, findings, tmp_path):
    writer = Writer()
    rules = writer.text(40)
    clocks = ["09:00:00"] * others + [f"10:0{n}:17" for n in range(strays)]
    records = [chat(system(f"Time: {clock}\n{rules}"), user(writer.text(20))) for clock in clocks]
    assert len(report(write_lines(tmp_path / "log", records))["findings"]) == findings
