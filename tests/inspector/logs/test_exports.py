"""The exports of tracers, gateways and archives."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.errors import UserError
from engine.text.chat import content_text, server_messages, server_tools
from inspector.logs.reader import read_logs
from inspector.logs.records import ReadOptions
from tests.harness import cli, report, write_lines
from tests.inspector.logs import exports
from tests.inspector.logs.exports import (
    CACHED,
    CHAT_URL,
    EXPORTS,
    GENAI,
    OPENAI,
    PROMPT,
    SECRET,
    generation,
    har,
    har_entry,
    sdk_dump,
)


def read(folder, *records, **options):
    return read_logs([str(write_lines(folder / "export", records))], ReadOptions(**options))


def as_sent(request):
    return server_messages(request.prompt, keep_parts=False, knows_developer=False), server_tools(request.prompt)


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_of_one_call_reads_as_that_call(name, tmp_path):
    [plain], log = read(tmp_path, OPENAI).requests, read(tmp_path, EXPORTS[name])
    [request] = log.requests
    assert as_sent(request) == as_sent(plain)
    assert (request.model, request.reported_prompt_tokens, request.reported_cached_tokens) == ("m", PROMPT, CACHED)
    assert content_text(request.output.message["content"]) == exports.ANSWER
    assert (request.caveats, log.skipped, log.promptless) == ((), [], [])


def test_ollamas_stream_is_lines_of_json(tmp_path):
    lines = [{"message": {"role": "assistant", "content": text}, "done": False} for text in ("At ", "noon.")]
    reply = "".join(json.dumps(line) + "\n" for line in [*lines, {"done": True, "prompt_eval_count": 17}])
    [request] = read(tmp_path, exports.cassette("http://localhost:11434/api/chat", OPENAI, reply)).requests
    assert (request.output.message["content"], request.reported_prompt_tokens) == ("At noon.", 17)
    assert "template of its own" in request.caveats[0].text


def test_an_archives_other_traffic_is_counted_and_its_keys_reach_no_report(tmp_path):
    archive = har(
        har_entry(f"{CHAT_URL}?key={SECRET}", OPENAI, json.dumps(exports.REPLY)),
        har_entry(f"{CHAT_URL}?key={SECRET}", {**OPENAI, "messages": 7}, "{}"),
        har_entry(CHAT_URL, OPENAI, "{}", status=429),
        har_entry("https://example.com/v1/embeddings", {"model": "m", "input": "text"}, "{}"),
        har_entry("https://example.com/inbox/messages", {"messages": [{"role": "user", "content": SECRET}]}, "{}"),
        har_entry("https://example.com/app.js", None, "code", method="GET"),
    )
    log = write_lines(tmp_path / "log.har", [archive])
    result = cli(
        "analyze",
        log,
        "--all",
        "--html",
        tmp_path / "page",
        "--per-request",
        tmp_path / "lines",
        "--write-fixed",
        tmp_path / "fixed",
    )
    summary = report(log)
    passed_over = {"unrelated HTTP request": 2, "failed call": 1, "embedding or counting call": 1}
    assert (summary["requests"], len(summary["skipped"]), summary["inputs"][0]["passed_over"]) == (1, 1, passed_over)
    assert SECRET not in "".join(
        [result.output, str(summary), *((tmp_path / n).read_text() for n in ("page", "lines", "fixed"))]
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"interactions:\n- request:\n    key: '{SECRET}\n", "Not valid YAML.$"),
        (
            "interactions:\n- &a0 [x]\n" + "".join(f"- &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
            "limit of 64 MiB",
        ),
        ("interactions:\n- " + "[" * 500, "deeper than the limit"),
        ("interactions:\n- !!bool maybe\n", "Not valid YAML.$"),
        ("interactions:\n- 1" + ":1" * 400 + ".5\n", "Not valid YAML.$"),
    ],
    ids=["broken", "aliases", "deep", "wrong tag", "huge number"],
)
def test_a_bad_cassette_is_refused_without_quoting_it(text, words, tmp_path):
    with pytest.raises(UserError, match=words):
        read(tmp_path, text)


@pytest.mark.timeout(10)
def test_an_aws_event_of_no_length_ends_its_stream(tmp_path):
    [request] = read(tmp_path, exports.cassette(CHAT_URL, OPENAI, bytes(12) + b"{}" + bytes(4))).requests
    assert "encoding that is not read" in request.caveats[0].text


def test_a_streams_chunks_have_the_same_limit_of_depth_as_records(tmp_path):
    deep = '{"a":' * 600 + "1" + "}" * 600
    start = {"type": "content_block_start", "content_block": {"type": "tool_use", "name": "f"}}
    delta = {"type": "content_block_delta", "index": 0, "delta": {"partial_json": deep}}
    replies = [{"type": "message_start", "message": {}}, start, delta], f'data: {{"message": {deep}}}\n'
    assert len(read(tmp_path, *({**OPENAI, "response": reply} for reply in replies)).requests) == 2


def test_a_call_that_a_tool_makes_is_not_the_call_around_that_tool(tmp_path):
    spans = [("1", None, GENAI), ("2", "1", {"gen_ai.operation.name": "execute_tool"}), ("3", "2", GENAI)]
    assert len(read(tmp_path, *sdk_dump(spans)).requests) == 2


def test_exports_that_overlap_count_each_call_once(tmp_path):
    write_lines(tmp_path / "monday.jsonl", [generation(id="a"), generation(id="b")])
    write_lines(tmp_path / "week.jsonl", [generation(id="b"), generation(id="c")])
    log = read_logs([str(tmp_path)])
    assert (len(log.requests), log.inputs[1].passed_over) == (3, {"repeated call": 1})


def test_equal_calls_at_one_time_are_each_kept_once(tmp_path):
    call = {"prompt": "Hello there.", "timestamp": 1_790_000_001}
    write_lines(tmp_path / "a.jsonl", [call] * 3000)
    write_lines(tmp_path / "b.jsonl", [call] * 3100)
    log = read_logs([str(tmp_path)])
    assert (len(log.requests), log.inputs[1].passed_over) == (3100, {"repeated call": 3000})


def test_traces_without_their_observations_are_no_prompts(tmp_path):
    with pytest.raises(UserError, match="Export the observations"):
        read(tmp_path, {"id": "t", "bookmarked": False, "input": "What the user typed"})


def test_a_bad_line_of_an_export_costs_only_itself(tmp_path):
    log = read(tmp_path, generation(id="a"), {"trace": {}, "observations": [7]}, generation(id="b"))
    assert (len(log.requests), [skip.place.line for skip in log.skipped]) == (2, [2])


@pytest.mark.parametrize(
    "logged",
    [
        {"input": exports.MESSAGES[3:]},
        {"usageDetails": {"input": 9000}},
        {"input": None},
        {"input": {"state": 1}},
        {"input": json.dumps(exports.MESSAGES)[:90]},
        {"input": [{"role": "user", "content": "__REDACTED__"}]},
    ],
    ids=["newest message", "no system prompt", "no input", "unknown shape", "cut", "masked"],
)
def test_a_tracer_that_left_part_of_a_prompt_out_is_noticed(logged, tmp_path):
    log = read(tmp_path, generation(**logged))
    assert [request.is_partial for request in (*log.requests, *log.promptless)] == [True]


def test_a_cached_count_that_is_left_out_is_zero_only_beside_one_that_is_not(tmp_path):
    without = [generation(id=name, usageDetails={"input": PROMPT}) for name in "ab"]
    assert [r.reported_cached_tokens for r in read(tmp_path, *without, generation()).requests] == [0, 0, CACHED]
    summary = report(write_lines(tmp_path / "log.jsonl", without))
    assert (summary["reported"]["prompt_tokens"], summary["reported"]["cached_tokens"]) == (2 * PROMPT, None)
    assert "Nothing to fix" not in summary["verdict"]


def test_litellms_calls_that_reached_no_model_are_passed_over(tmp_path):
    row = EXPORTS["litellm spend log"]
    others = [{"cache_hit": "True"}, {"call_type": "aembedding"}, {"status": "failure"}]
    log = read(tmp_path, row, {**row, "proxy_server_request": "{}"}, *({**row, **other} for other in others))
    assert (len(log.requests), log.promptless[0].reported_cached_tokens, len(log.inputs[0].passed_over)) == (
        1,
        CACHED,
        3,
    )


def test_a_tenant_field_is_looked_for_in_the_envelope(tmp_path):
    record = {**EXPORTS["bedrock log"], "identity": {"arn": "team-a"}}
    assert read(tmp_path, record, tenant_field="identity.arn").requests[0].salt == "team-a"


def test_a_swe_agents_prompts_are_those_after_its_history_processor(tmp_path):
    def turns(*texts):
        return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]

    demo = [{**turn, "is_demo": True} for turn in turns("demo", "shown")]
    history = demo + turns("task", "ls", "files", "cat", "text", "submit")
    steps = [
        {"messages": demo + turns("task", "ls", "files")},
        {"messages": demo + turns("task", "ls", "omitted", "cat", "text")},
        {},
    ]
    trajectory = {"history": history, "trajectory": steps, "info": {"model_stats": {"tokens_sent": 77, "api_calls": 3}}}
    prompts = [[m["content"] for m in r.prompt.messages[2:]] for r in read(tmp_path, trajectory).requests]
    assert prompts == [["task"], ["task", "ls", "files"], ["task", "ls", "omitted", "cat", "text"]]
    assert report(tmp_path / "export")["reported"]["prompt_tokens"] == 77
    trajectory |= {
        "trajectory": [],
        "replay_config": json.dumps({"agent": {"history_processors": [{"type": "last_n_observations"}]}}),
    }
    assert [request.is_partial for request in read(tmp_path, trajectory).requests] == [False, True, True]


def test_the_local_ids_of_two_traces_are_not_the_same_text(tmp_path):
    def call(time, blocks):
        return {"t": time, "type": "n", "model": "m", "in": 64 * len(blocks) + 5, "hash_ids": blocks}

    helper = {"t": 100, "type": "subagent", "agent_id": "a", "requests": [call(0, [9]), call(5, [9, 10])]}
    for name in "ab":
        trace = {
            "id": name,
            "block_size": 64,
            "hash_id_scope": "local",
            "requests": [call(0, [1, 2]), helper, call(50, [1, 2, 3])],
        }
        write_lines(tmp_path / f"{name}.json", [trace])
    assert [r.time for r in read_logs([str(tmp_path / "a.json")]).requests] == [0, 50, 100, 105]
    assert report(tmp_path)["cached_tokens"] == 2 * (128 + 64)


def test_mooncake_counts_milliseconds_and_bailian_seconds(tmp_path):
    record = {"timestamp": 1500, "input_length": 600, "hash_ids": [1, 2]}
    assert [read(tmp_path, one).requests[0].time for one in (record, {**record, "chat_id": 1})] == [1.5, 1500]
    cli("analyze", write_lines(tmp_path / "log.jsonl", [record]), "--write-fixed", tmp_path / "fixed.jsonl")
    assert read_logs([str(tmp_path / "fixed.jsonl")]).requests[0].time == 1.5


@pytest.mark.parametrize("length", [100, 1000, 5000])
def test_dots_in_the_middle_of_a_message_are_its_own(length, tmp_path):
    assert read(tmp_path, {"prompt": "a" * length + "..." + "b" * length}).requests[0].caveats == ()


def damaged(value, data):
    """With one part of it replaced."""
    if isinstance(value, dict | list | tuple) and value and data.draw(st.integers(0, 5)):
        copy = dict(value) if isinstance(value, dict) else list(value)
        key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        copy[key] = damaged(value[key], data)
        return copy
    return data.draw(st.sampled_from([None, 7, -1.5, "", "text", "[{}]", [], [7], [[]], [{}], {}, {"a": None}, True]))


@given(st.sampled_from([export for export in EXPORTS.values() if not isinstance(export, str)]), st.data())
def test_a_damaged_export_gives_a_result_or_a_message(tmp_path_factory, export, data):
    log = read(tmp_path_factory.getbasetemp(), {"prompt": "first"}, damaged(export, data) or {})
    assert log.requests[0].prompt.text == "first" or log.by_time
