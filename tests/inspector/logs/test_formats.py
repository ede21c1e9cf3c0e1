"""Each format, from a record to the tokens that a cache sees."""

import json

import pytest

from inspector.logs.reader import read_logs
from inspector.logs.records import ReadOptions
from inspector.prompts.encoder import Encoder, TextOptions
from tests.harness import DATA, cli, per_request, report, write_lines

SYSTEM = "You are the assistant of a weather service, and answer in one short and friendly sentence. " * 3
SCHEMA = {"type": "object", "properties": {"cityName": {"type": "string"}}}
FUNCTION = {"name": "forecast", "description": "The forecast.", "parameters": SCHEMA}
CALL = {"id": "c1", "type": "function", "function": {"name": "forecast", "arguments": '{"cityName":"Oslo"}'}}
MESSAGES = [
    {"role": "system", "content": SYSTEM},
    {"role": "user", "content": "Oslo?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "Snow"},
]
BODY = {"messages": MESSAGES, "tools": [{"type": "function", "function": FUNCTION}]}
ANSWER = {"role": "assistant", "content": "It snows."}
SAME_REQUEST = [
    ("openai", BODY),
    ("openai", {**BODY, "messages": [{**MESSAGES[0], "role": "developer"}, *MESSAGES[1:]]}),
    ("openai", {**BODY, "messages": [{key.title(): value for key, value in m.items()} for m in MESSAGES]}),
    ("openai", {"messages": json.dumps(MESSAGES), "functions": [FUNCTION]}),
    ("openai", {"input": MESSAGES, "model_parameters": {"tools": BODY["tools"], "extra_body": {}}}),
    ("openai", {"input": json.dumps(MESSAGES[1:]), "system_prompt": SYSTEM, "tools": BODY["tools"]}),
    (
        "openai",
        {
            **BODY,
            "messages": [{"role": "System", "text": SYSTEM}, {"role": "human", "parts": ["Oslo?"]}, *MESSAGES[2:]],
        },
    ),
    ("batch", {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": BODY}),
    ("pair", {"request": BODY, "response": {"choices": [{"message": ANSWER}]}}),
    ("pair", {"request": {"body": json.dumps(BODY)}, "response": {"body": {"choices": [{"message": ANSWER}]}}}),
    ("transcript", {**BODY, "messages": [*MESSAGES, ANSWER]}),
    ("transcript", {"traj": [*MESSAGES, ANSWER], "tools": BODY["tools"]}),
    (
        "transcript",
        {
            "system": SYSTEM,
            "tools": json.dumps([FUNCTION]),
            "conversations": [
                {"from": "human", "value": "Oslo?"},
                {"from": "function_call", "value": '{"name": "forecast", "arguments": {"cityName": "Oslo"}}'},
                {"from": "observation", "value": "Snow"},
                {"from": "gpt", "value": "It snows."},
            ],
        },
    ),
    (
        "anthropic",
        {
            "system": [
                {"type": "text", "text": "x-anthropic-billing-header: cch=1"},
                {"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}},
            ],
            "tools": [{"name": "forecast", "description": "The forecast.", "input_schema": SCHEMA}],
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "Oslo?"}]},
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "c1", "name": "forecast", "input": {"cityName": "Oslo"}}],
                },
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "Snow"}]},
            ],
        },
    ),
    (
        "responses",
        {
            "instructions": SYSTEM,
            "tools": [{"type": "function", **FUNCTION}],
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "Oslo?"}]},
                {"type": "function_call", "call_id": "c1", **CALL["function"]},
                {"type": "function_call_output", "call_id": "c1", "output": "Snow"},
            ],
        },
    ),
]
IDS = list(range(100, 133))


@pytest.fixture
def log(tmp_path):
    return lambda *records, name="log.jsonl": write_lines(tmp_path / name, records)


def rendered(path, **options):
    read = read_logs([str(path)], ReadOptions(**options))
    encoder = Encoder(TextOptions(chat_template=str(DATA / "cases" / "tools.jinja")), read)
    return [encoder.tokenizer.decode(prompt.ids) for prompt in encoder.encode_all(read.requests)]


def cached(tmp_path, *arguments):
    return [line["cached_tokens"] for line in per_request(tmp_path, *arguments)]


@pytest.mark.parametrize(("name", "record"), SAME_REQUEST)
def test_every_chat_format_gives_the_same_prompt(name, record, log):
    assert rendered(log(record))[-1] == (
        f"<|im_start|>system\n{SYSTEM}\n<tool>forecast: The forecast. {json.dumps(SCHEMA)}</tool><|im_end|>\n"
        "<|im_start|>user\nOslo?<|im_end|>\n"
        '<|im_start|>assistant\n<call>forecast {"cityName": "Oslo"}</call><|im_end|>\n'
        "<|im_start|>tool\nSnow<|im_end|>\n<|im_start|>assistant\n"
    )
    assert list(read_logs([str(log(record))]).inputs[0].formats) == [name]


def test_a_transcript_is_a_request_for_each_assistant_turn_unless_it_is_continued(log):
    talk = {"messages": [*MESSAGES, ANSWER]}
    assert len(rendered(log(talk))) == 2
    assert len(rendered(log(talk), format="openai")) == 1
    [text] = rendered(log({**talk, "continue_final_message": True}))
    assert text.endswith("assistant\nIt snows.")


def test_a_turns_reply_is_cached_for_the_next_turn_tool_calls_too(log, tmp_path):
    talk = [*MESSAGES, ANSWER, {"role": "user", "content": "Thanks"}, ANSWER]
    path = log({"messages": talk})
    lines = per_request(tmp_path, path, "--block-size", 1, "--chat-template", DATA / "cases" / "tools.jinja")
    tokenizer = Encoder(TextOptions()).tokenizer
    for line, text, ending in zip(lines[1:], rendered(path)[1:], ("</call>", "It snows."), strict=True):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert tokenizer.decode(ids[: line["cached_tokens"]]).endswith(ending)


def test_the_last_sampled_token_is_not_cached(log, tmp_path):
    path = log({"prompt_token_ids": IDS[:20], "output_token_ids": IDS[20:32]}, {"prompt_token_ids": IDS})
    assert cached(tmp_path, path) == [0, 16]
    path = log({"prompt_token_ids": IDS[:20], "output_token_ids": IDS[20:]}, {"prompt_token_ids": IDS})
    assert cached(tmp_path, path) == [0, 32]


def test_a_flat_trace_has_no_template_and_caches_its_output(log, tmp_path):
    path = log({"input": " a" * 20, "output": " b" * 12}, {"input": " a" * 20 + " b" * 12 + " c"})
    assert [(r["prompt_tokens"], r["cached_tokens"]) for r in per_request(tmp_path, path)] == [(20, 0), (33, 32)]


def test_a_completions_request_may_hold_several_prompts(log):
    assert rendered(log({"url": "/v1/completions", "body": {"prompt": ["one", "two"]}})) == ["one", "two"]


def test_a_question_set_uses_first_turns_and_says_so(log):
    path = log({"question_id": 1, "turns": ["Why?", "And then?"]})
    assert rendered(path) == ["<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"]
    assert "later turns" in report(path)["warnings"][0]


def test_a_vllm_log_old_and_new(log, tmp_path):
    text = 'it\'s "x"\n, prompt_token_ids: [1], ' + "word " * 20

    def old(time, prompt, ids, adapter=None):
        fields = f"prompt: {prompt!r}, params: P(n=1), prompt_token_ids: {ids}, lora_request: {adapter}"
        return f"INFO {time} logger.py:37] Received request a: {fields}."

    worker = "\x1b[1;36m(APIServer pid=1)\x1b[0;0m"
    lines = [
        "INFO 12-31 23:59:58 api_server.py:1] Started",
        old("12-31 23:59:59", text, IDS),
        f"{worker} DEBUG 01-01 00:00:01 [logger.py:9] Request b details: prompt: None, prompt_token_ids: {IDS}.",
        f"{worker} INFO 01-01 00:00:01 [logger.py:9] Received request b: params: P(n=1), lora_request: None.",
        old("01-01 00:00:02", "", IDS, "LoRARequest(lora_name='sql')"),
        old("01-01 00:00:03", text, None),
        old("01-01 00:00:04", text, IDS)[:90],
    ]
    path = log(*lines, name="server.log")
    assert cached(tmp_path, path) == [0, 32, 0, 0]
    assert rendered(path)[-1] == text
    assert [skip["line"] for skip in report(path)["skipped"]] == [7]


def test_a_hash_trace_chains_its_ids_and_finds_its_block_size(log, tmp_path):
    path = log(
        *(
            {"input_length": n, "hash_ids": ids}
            for n, ids in [(56, [1, 2, 3, 4]), (64, [1, 2, 3, 4]), (40, [9, 2, 3]), (70, [1, 2, 3, 4, 5])]
        )
    )
    assert report(path)["block_size"] == 16
    assert cached(tmp_path, path) == cached(tmp_path, path, "--cache", "radix") == [0, 48, 0, 64]
    assert cached(tmp_path, path, "--block-size", 32) == [0, 32, 0, 64]
    assert "multiple of 16" in cli("analyze", path, "--block-size", 8).stderr


def test_a_hash_trace_that_leaves_its_block_size_open_asks_for_it(log):
    path = log({"input_length": 10, "hash_ids": [1]})
    assert "--block-size" in cli("analyze", path).stderr
    assert report(path, "--block-size", 64)["requests"] == 1


def test_requests_replay_in_time_order_whatever_the_unit(log, tmp_path):
    times = [
        1_790_000_004_000_000,
        "2026-09-21T14:13:23Z",
        1_790_000_002_000,
        1_790_000_001.5,
        "2026-09-21 16:13:21+02:00",
    ]
    path = log(*({"prompt_token_ids": IDS, "timestamp": time} for time in times))
    assert [request.index for request in read_logs([str(path)]).requests] == [4, 3, 2, 1, 0]
    assert cached(tmp_path, path) == [32, 32, 32, 32, 0]


def test_equal_absent_and_ambiguous_times_keep_their_place(log):
    path = log(*({"prompt_token_ids": IDS, "timestamp": time} for time in [5, None, "01/02/2026", 5, 1]))
    assert [request.index for request in read_logs([str(path)]).requests] == [4, 0, 1, 2, 3]
    assert len(report(path)["warnings"]) == 2


def test_model_adapter_and_salt_partition_and_user_does_not(log, tmp_path, tiny_model):
    extras = [{}, {"model": "a"}, {"model": "b"}, {"model": "a", "lora_name": "x"}, {"extra_body": {"cache_salt": "s"}}]
    extras += [{"user": "u", "prompt_cache_key": "k"}, {"model": "a"}, {"cache_salt": "s"}]
    path = log(*({"prompt_token_ids": IDS, **extra} for extra in extras))
    assert cached(tmp_path, path) == cached(tmp_path, path, "--engine", "--model", tiny_model) == [0] * 5 + [32] * 3


def test_tenant_field_tries_a_partition(log, tmp_path):
    path = log(*({"body": {"prompt": IDS, "metadata": {"org": org}}} for org in ["a", 7, "a", 7]))
    assert cached(tmp_path, path, "--tenant-field", "metadata.org") == [0, 0, 32, 32]
    assert "No record has the field" in cli("analyze", path, "--tenant-field", "team").stderr


@pytest.mark.parametrize(
    ("record", "path"),
    [
        ({"event": {"calls": [{"payload": BODY}]}}, "event.calls[0].payload"),
        ({"attributes": {"llm.request": json.dumps(BODY)}}, "attributes.llm.request"),
        ({"Data": [BODY]}, "data"),
        ({"e": BODY}, "e.messages"),
    ],
)
def test_field_reaches_into_a_wrapper(record, path, log):
    assert rendered(log(record), field=path) == rendered(log(BODY))


def picture(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": SYSTEM}]
    return {"messages": [MESSAGES[0], {"role": "user", "content": parts}]}


def test_an_images_identity_enters_the_key_and_its_size_is_an_estimate(log, tmp_path):
    path = log(picture("a.png"), picture("b.png"), picture("a.png"))
    _, other, same = cached(tmp_path, path)
    assert other < 100 < 600 < same
    summary = report(path)
    assert summary["estimated"]
    assert "estimated at 576 tokens" in summary["warnings"][0]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": [{"role": "user", "content": "abc... (litellm_truncated 900 chars)"}]}, "logger cut"),
        ({"text": "a" * 1024 + " ... " + "b" * 1024}, "logger cut"),
        ({"input": "And then?", "previous_response_id": "resp_1"}, "history is on the server"),
        ({"prompt": "hi", "model": "Qwen/Qwen3-8B"}, "names Qwen/Qwen3-8B, but the tokenizer in use"),
        ({"request": {"prompt": "hi"}, "response": {"usage": {"prompt_tokens": 9}}}, "another number of prompt tokens"),
        ({"prompt": "x" * 40, "prompt_token_ids": list(range(40))}, "logger cut"),
        ({"instruction": "Go on.", "history": [["a", "b"]]}, "'history' changes the prompt"),
        (BODY, "built-in one that keeps them"),
    ],
)
def test_what_makes_the_rate_an_estimate_is_reported(record, words, log):
    summary = report(log(record))
    assert summary["estimated"]
    assert words in summary["warnings"][0]
    assert "(an estimate)" in cli("analyze", log(record)).stdout


def test_a_named_models_template_is_used_even_if_it_ignores_tools(log):
    named = report(log(BODY), "--model", "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert "ignores tools and tool calls" in named["warnings"][0]
    assert named["prompt_tokens"] < report(log(BODY))["prompt_tokens"]


def test_half_a_character_skips_only_its_record(log):
    summary = report(log({"prompt": "a\ud83d"}, {"prompt": "fine"}))
    assert (summary["requests"], "\\ud83d" in summary["skipped"][0]["reason"]) == (1, True)


def test_tokenizer_takes_a_folder_or_a_file_and_the_model_is_then_not_fetched(log, tmp_path, tiny_model):
    path = log({"prompt": SYSTEM})
    alone = tmp_path / "copy.json"
    alone.write_text(Encoder(TextOptions()).tokenizer.spec.backend)
    for tokenizer in (tiny_model, alone):
        summary = report(path, "--model", "someone/gated", "--tokenizer", tokenizer)
        assert (summary["tokenizer"], summary["prompt_tokens"]) == (str(tokenizer), report(path)["prompt_tokens"])


def test_a_template_that_passes_over_a_role_is_reported(log, tmp_path):
    template = tmp_path / "t.jinja"
    template.write_text("{% for m in messages if m.role != 'tool' %}{{ m.content }}{{ m.tool_calls }}{% endfor %}")
    assert (
        "leaves out the text of 'tool'"
        in report(log({"messages": MESSAGES}), "--chat-template", template)["warnings"][0]
    )


def test_a_vllm_logs_replies_are_cached(log, tmp_path):
    start = "INFO 01-01 00:00:01 [logger.py:9]"
    lines = [
        f"{start} Request a details: prompt: None, prompt_token_ids: {IDS[:10]}.",
        f"{start} Generated response a details: output_token_ids: {IDS[10:]}",
        f"{start} Generated response a: output: 'text', finish_reason: stop",
        f"{start} Request b details: prompt: None, prompt_token_ids: {IDS}.",
    ]
    assert cached(tmp_path, log(*lines, name="server.log")) == [0, 32]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": [{"role": "user", "body": "Hello"}]}, "has no content"),
        ({"system": "a", "messages": [{"role": "assistant", "tool_calls": [7]}]}, "tool_calls[0] must be an object"),
        ({"text": "a", "input": "b"}, "Name one with --field"),
        ({"prompt": "a", "cache_hit": True}, "reached no server"),
        ({"custom_id": "1", "response": {"body": {}}}, "batch's output"),
        ({"model": "text-embedding-3", "input": "a"}, "embedding"),
    ],
)
def test_a_record_that_would_be_misread_is_refused(record, words, log):
    assert words in cli("analyze", log(record)).stderr
