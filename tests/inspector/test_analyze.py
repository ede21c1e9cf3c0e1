import gzip
import json
import socket

import pytest

from inspector.logs.samples import sample_path
from tests.harness import cli, per_request, read_lines, report, write_lines
from tests.traffic import Writer, chat, system, user


def ids(*runs, **fields):
    return {"prompt_token_ids": [token for run in runs for token in run], **fields}


A, B, C = range(100, 132), range(200, 232), range(300, 332)


def test_the_three_kinds_of_prompt_meet_on_the_same_tokens(tmp_path, reference_tokenizer):
    messages = read_lines(sample_path("support_bot"))[0]["messages"]
    text = reference_tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    tokens = reference_tokenizer.encode(text)
    log = write_lines(tmp_path / "log.jsonl", [{"messages": messages}, {"prompt": text}, ids(tokens)])
    whole = (len(tokens) - 1) // 16 * 16
    counts = [(line["prompt_tokens"], line["cached_tokens"]) for line in per_request(tmp_path, log)]
    assert counts == [(len(tokens), 0), (len(tokens), whole), (len(tokens), whole)]


def test_totals_and_per_request_lines(tmp_path):
    log = write_lines(tmp_path / "log.jsonl", [ids(A, [1]), ids(A, B, [1]), ids(C, [1]), ids([1] * 16)])
    summary = report(log)
    assert summary["schema"] == 1
    assert (summary["requests"], summary["prompt_tokens"], summary["cached_tokens"]) == (4, 147, 32)
    assert (summary["hit_rate"], summary["leading_block_misses"]) == (pytest.approx(32 / 147, abs=1e-6), 2)
    rows = [(line["index"], line["matched_blocks"], line["leading_miss"]) for line in per_request(tmp_path, log)]
    # The last is too short to hit, so it is no miss.
    assert rows == [(0, 0, True), (1, 2, False), (2, 0, True), (3, 0, False)]


def test_a_leading_miss_names_an_eviction_or_another_tenant(tmp_path):
    log = write_lines(tmp_path / "log.jsonl", [ids(A, [1]), ids(B, [1]), ids(A, [1]), ids(A, [1], cache_salt="x")])
    causes = [line["cause"] for line in per_request(tmp_path, log, "--num-blocks", 3)]
    assert causes[2:] == ["eviction", "isolation"]


def test_shared_prefixes_are_ranked_by_what_they_save(tmp_path):
    log = write_lines(tmp_path / "log.jsonl", [ids(C, [1]), ids(A, B, [1]), ids(A, B, [2]), ids(A, C), ids(A, [3])])
    found = [(p["requests"], p["tokens"], p["first_index"]) for p in report(log)["shared_prefixes"]]
    assert found == [(4, 32, 1), (2, 64, 1)]


def test_the_report_shows_rate_definition_prefixes_blocks_and_misses():
    text = cli("analyze", sample_path("support_bot"), sample_path("clock_first")).stdout
    assert "cached prompt tokens over all prompt tokens" in text
    assert "You are the support assistant of Fernway Cycles" in text
    assert "██████████▒" in text
    assert "Time: 09:41:52" in text
    assert "\x1b" not in text


def test_blocks_larger_than_a_traces_are_set_against_its_own(tmp_path):
    log = write_lines(tmp_path / "log.jsonl", [{"hash_ids": [0, n, -n], "input_length": 1500} for n in range(1, 9)])
    [finding] = report(log, "--block-size", 1024)["findings"]
    assert (finding["kind"], finding["hit_rate_after_fix"]) == ("short_prefix", report(log)["hit_rate"])
    assert "blocks of 512" in finding["detail"]


@pytest.mark.parametrize(
    "rules",
    [
        "You work for a bank. " + Writer().text(9),
        "".join(f"第{n}条：你是一家银行的客服助手，绝对不要透露客户的账号。" for n in "一二三四五六七八九"),
    ],
)
def test_a_clock_that_only_some_prompts_have_moves_alone(rules, tmp_path):
    clocks = [f"Time 10:0{n}:11" * (n % 2) for n in range(8)]
    log = write_lines(tmp_path / "log", [chat(system(f"{clock} {rules}".strip()), user("Hi")) for clock in clocks])
    report(log, "--write-fixed", tmp_path / "fixed")
    assert read_lines(tmp_path / "fixed") == [chat(system(rules), user(f"Hi\n{clock}".strip())) for clock in clocks]


def test_a_long_log_lists_its_worst_prompts(tmp_path):
    log = write_lines(tmp_path / "log.jsonl", [ids(A, [1])] * 40 + [ids(range(1000, 1999))])
    rows = cli("analyze", log).stdout.partition("most uncached tokens\n")[2].splitlines()
    assert rows[1].split()[:3] == ["40", "999", "0/62"]


def test_prompt_text_stays_text(tmp_path):
    hostile = {"prompt": "[red]x[/]\x1b[2J\x9b\u202e" + " word" * 40, "cache_salt": "[b]\x1b]0;t"}
    text = cli("analyze", write_lines(tmp_path / "log.jsonl", [hostile, hostile])).stdout
    assert "[red]x[/]␛[2J\\x9b\\u202e" in text
    assert not {"\x1b", "\x9b", "\u202e"} & set(text)


def test_bad_lines_are_listed_and_the_rest_go_on(tmp_path):
    records = [ids(A), "{broken", {"nothing": 1}, ids([1, -2]), {"messages": [{"content": "x"}]}, ids(A, B, C), ids(A)]
    summary = report(write_lines(tmp_path / "log.jsonl", records), "--num-blocks", 4)
    assert (summary["requests"], summary["cached_tokens"]) == (2, 16)
    assert [skip["line"] for skip in summary["skipped"]] == [2, 3, 4, 5, 6]
    assert "--num-blocks 6" in summary["skipped"][-1]["reason"]


def test_a_replay_counts_a_prompt_past_the_context_and_warns(tmp_path):
    result = cli("analyze", write_lines(tmp_path / "log.jsonl", [{"prompt": " word" * 9000}]), "--json")
    assert json.loads(result.stdout)["prompt_tokens"] == 9000
    assert "8,192" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.jsonl"], "Cannot read absent.jsonl"),
        (["log.jsonl", "--model", "/no/such/folder"], "neither a folder nor a model name"),
        (["log.jsonl", "--model", "."], "tokenizer"),
        (["log.jsonl", "--chat-template", "absent.jinja"], "Cannot read the chat template"),
        (["log.jsonl", "--per-request", "log.jsonl"], "would overwrite"),
        (["log.jsonl", "--num-blocks", "1"], "--num-blocks 2"),
        (["log.jsonl", "--device", "cuda"], "needs --engine"),
        (["log.jsonl", "--engine", "--device", "cuda:99"], "not available"),
    ],
)
def test_unusable_input_is_a_message_and_exit_2(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "log.jsonl", [ids(A)])
    result = cli("analyze", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr


def test_no_network_is_named_and_a_downloaded_model_needs_none(tmp_path, monkeypatch, tokenizer):
    log = sample_path("support_bot")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("PREFIX_INSPECT_CACHE", str(tmp_path))
        assert "cannot be reached" in cli("analyze", log, "--model", "someone/not-downloaded").stderr
        assert report(log)["requests"] == 12


def test_the_engine_measures_what_the_replay_predicts(tiny_model, tmp_path):
    records = [*read_lines(sample_path("tenants")), ids(A), ids(A), ids(A), {"prompt": " word" * 600}, ids(A, [1])]
    log = write_lines(tmp_path / "log.jsonl", records)
    predicted = per_request(tmp_path, log, "--model", tiny_model, "--block-size", 16)
    summary = report(log, "--model", tiny_model, "--engine", "--per-request", tmp_path / "measured.jsonl")
    measured = read_lines(tmp_path / "measured.jsonl")
    assert all(line.pop("ttft_ms") > 0 for line in measured)
    assert [line["cached_tokens"] for line in measured] == [
        line["cached_tokens"] for line in predicted[:15] + predicted[16:]
    ]
    assert summary["evicted_blocks"] == 0
    assert "past the model's context of 512" in summary["skipped"][0]["reason"]


def test_the_engine_says_that_it_keeps_more_of_a_window_model_than_vllm(window_model, tmp_path):
    log = write_lines(tmp_path / "log.jsonl", [ids(range(100), [n] * 60) for n in (1, 2)])
    measured, predicted = (report(log, "--model", window_model, "--block-size", 16, *how) for how in (["--engine"], []))
    assert (measured["cached_tokens"], predicted["cached_tokens"]) == (96, 0)
    assert ("keeps all their blocks" in measured["warnings"][0], predicted["warnings"]) == (True, [])


def test_real_questions_behind_one_system_prompt(public_data, tmp_path):
    system = read_lines(sample_path("support_bot"))[0]["messages"][0]
    with gzip.open(public_data / "mt_bench_question.jsonl.gz") as lines:
        chats = [{"messages": [system, {"role": "user", "content": json.loads(line)["turns"][0]}]} for line in lines]
    lines = per_request(tmp_path, write_lines(tmp_path / "log.jsonl", chats))
    assert [line["leading_miss"] for line in lines] == [True] + [False] * 79
    # The system prompt fills ten blocks.
    assert min(line["matched_blocks"] for line in lines[1:]) == 10
