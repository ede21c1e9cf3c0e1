"""Servers' own logs, and what their routes do to a request."""

import json

import pytest

from engine.cache.kinds import Server
from engine.defaults import DEFAULT_MODEL
from inspector.logs.reader import read_logs
from inspector.prompts.encoder import Encoder, TextOptions
from tests.harness import DATA, report, write_lines

VLLM, SGLANG = "INFO 03-01 10:00:00 [logger.py:1] ", "[2026-03-01 10:00:00] "
TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
INLINE = {
    "system": "Rules.",
    "messages": [{"role": "user", "content": "Hi"}, {"role": "system", "content": "Note."}],
}


def read(folder, *lines):
    return read_logs([str(write_lines(folder / "log", lines))])


def body(name, text, **more):
    return f"{VLLM}Request {name} JSON body: {json.dumps({'prompt': text, **more})}"


def details(name, text):
    return f"{VLLM}Request {name} details: prompt: {text!r}, prompt_token_ids: [1, 2], prompt_embeds shape: None."


def received(name):
    return f"{VLLM}Received request {name}: params: SamplingParams(n=1), lora_request: None."


def test_a_body_that_was_not_served_is_passed_over(tmp_path):
    log = read(
        tmp_path, body("a", "tokenize me"), body("b", ["one", "two"]), received("cmpl-b-0"), received("cmpl-b-1")
    )
    assert ([r.prompt.text for r in log.requests], log.inputs[0].passed_over) == (
        ["one", "two"],
        {"unserved request": 1},
    )


def test_a_clients_own_request_id_does_not_lose_or_swap_salts(tmp_path):
    lines = body("a", "first", cache_salt="east"), body("b", "second", cache_salt="west")
    log = read(tmp_path, *lines, details("cmpl-mine-0", "first"), details("cmpl-yours-0", "second"))
    assert [(r.salt, r.caveats) for r in log.requests] == [("east", ()), ("west", ())]


def test_a_body_that_the_logger_cut(tmp_path):
    log = read(tmp_path, body("a", "one")[:-4], details("cmpl-a-0", "one"), body("b", "two")[:-4], received("cmpl-b-0"))
    assert ("cache_salt may be lost" in log.requests[0].caveats[0].text, "cut short" in log.skipped[0].reason) == (
        True,
        True,
    )


def test_a_line_with_a_key_in_two_spellings_costs_only_itself(tmp_path):
    twice = {"top_p": 1, "topP": 2}
    of_vllm = body("a", "bad", **twice), received("cmpl-a-0"), body("b", "good"), received("cmpl-b-0")
    of_sglang = (sglang_json("request.received", one) for one in ({"text": "bad", **twice}, {"text": "good"}))
    for lines in (of_vllm, of_sglang):
        log = read(tmp_path, *lines)
        [skip] = log.skipped
        assert ([r.prompt.text for r in log.requests], "'top_p' twice" in skip.reason) == (["good"], True)


META = {"prompt_tokens": 3000, "cached_tokens": 1500}


def sglang_json(event, request, **more):
    return SGLANG + json.dumps({"timestamp": "2026-03-01T10:00:00", "event": event, "obj": request, **more})


@pytest.mark.parametrize(
    "line",
    [
        sglang_json(
            "request.finished",
            {"rid": "a", "text": "a" * 1024 + "..." + "b" * 1024, "input_ids": [1, "...", 2]},
            out={"meta_info": META},
        ),
        f"{SGLANG}Finish: obj=GenerateReqInput(rid='a', text='a' ... 'b', input_ids=[1] ... [2], other=<Thing at 0x1>)"
        f", out={{'meta_info': {META}}}",
        f"{SGLANG}Finish: obj=GenerateReqInput(rid='a', stream=False), out={{'meta_info': {META}}}",
    ],
    ids=["cut in JSON", "cut in text", "left out"],
)
def test_sglangs_lower_levels_are_reported_from_usage(line, tmp_path):
    summary = report(write_lines(tmp_path / "log", [line]))
    assert (summary["basis"], summary["hit_rate"], "--log-requests-level 3" in summary["warnings"][0]) == (
        "usage",
        0.5,
        True,
    )


def test_an_sglang_batch_has_a_key_and_a_reply_for_each_prompt(tmp_path):
    request = "GenerateReqInput(rid=['a', 'b'], input_ids=[[1, 2], [3]], extra_key=['x', ''])"
    out = [{"output_ids": [n], "meta_info": {"prompt_tokens": n, "cached_tokens": 0}} for n in (2, 1)]
    log = read(tmp_path, f"{SGLANG}Receive: obj={request}", f"{SGLANG}Finish: obj={request}, out={out}")
    assert [(list(r.prompt.ids), r.salt, list(r.output.ids)) for r in log.requests] == [
        ([1, 2], "extra_key=x", [2]),
        ([3], None, [1]),
    ]


def test_a_salt_and_an_extra_key_are_two_fields(tmp_path):
    keys = [{"cache_salt": "a"}, {"extra_key": "a"}, {"cache_salt": "a", "extra_key": "a"}, {"extra_key": ""}, {}]
    salts = [request.salt for request in read(tmp_path, *({"prompt": "Hi", **one} for one in keys)).requests]
    assert (len(set(salts)), salts[3:]) == (4, [None, None])


@pytest.mark.parametrize(
    "facts", [{"slots": "\ud800"}, {"\ud800": 1}, {"model": "a\0"}, {"model": "\ud800"}], ids=ascii
)
def test_damaged_facts_of_a_proxys_server_are_ignored(facts, tmp_path):
    log = read(tmp_path, {"proxy_log": 1, "prompt": "Hi", "server": {"cache": "vllm", **facts}})
    assert (len(log.requests), log.server) == (1, None)


def rendered(folder, record, template, server=Server.VLLM):
    (folder / "template").write_text(template)
    encoder = Encoder(TextOptions(chat_template=str(folder / "template"), server=server))
    return encoder.tokenizer.decode(encoder.encode(read(folder, record).requests[0]).ids)


def test_an_inline_system_message_is_placed_as_each_server_places_it(tmp_path):
    refuses = (DATA / "servers" / "system_first.jinja").read_text().partition("<|im")[0] + "{% endfor %}" + TURNS
    assert rendered(tmp_path, INLINE, TURNS) == "[system]Rules.[user]Hi[system]Note."
    assert rendered(tmp_path, INLINE, refuses) == "[system]Rules.Note.[user]Hi"
    assert rendered(tmp_path, INLINE, refuses, Server.SGLANG) == "[system]Rules.[user]Hi\n<system>\nNote.\n</system>"
    # vLLM's trial defines no special tokens, so this fails it too.
    assert rendered(tmp_path, INLINE, TURNS + "{{ eos_token + '' }}").startswith("[system]Rules.Note.[user]Hi")


@pytest.mark.parametrize(
    ("template", "effort"),
    [
        ("{{ reasoning_effort }} {{ enable_thinking }}", "none False"),
        (
            "{{ raise_exception('no') if reasoning_effort == 'none' else reasoning_effort }} {{ enable_thinking }}",
            "low True",
        ),
        ("{{ 'medium' if reasoning_effort == 'none' else reasoning_effort }}", "low"),
    ],
)
def test_thinking_that_is_off_is_the_least_effort_that_the_template_knows(template, effort, tmp_path):
    record = {
        "messages": INLINE["messages"][:1],
        "max_tokens": 9,
        "thinking": {"type": "disabled"},
        "output_config": {"effort": "high"},
    }
    assert rendered(tmp_path, record, TURNS + template) == f"[user]Hi{effort}"


def test_tools_that_are_deferred_found_added_and_removed(tmp_path):
    tools = [{"name": name, "input_schema": {}, "defer_loading": name != "old"} for name in ("old", "late", "found")]
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "late"}},
        {
            "type": "tool_addition",
            "tool": {"type": "tool_definition", "definition": {"name": "new", "input_schema": {}}},
        },
    ]
    result = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "tool_reference", "tool_name": "found"}]}
    record = {
        "tools": tools,
        "messages": [{"role": "user", "content": [result]}, {"role": "system", "content": changes}],
    }
    template = (
        "{% for t in tools or [] if not t.function.defer_loading %}{{ t.function.name }} {% endfor %}"
        "{% for m in messages %}{% for part in m.content %}{{ part.type }}:{{ part.name }}{% endfor %}{% endfor %}"
    )
    assert rendered(tmp_path, record, template) == "late new tool_reference:found"


def test_a_model_that_vllm_renders_without_jinja_is_an_estimate(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt_oss"}))
    options = "sample:support_bot", "--model", tmp_path, "--tokenizer", DEFAULT_MODEL
    summary = report(*options)
    assert summary["estimated"]
    assert any("Harmony" in warning for warning in summary["warnings"])
