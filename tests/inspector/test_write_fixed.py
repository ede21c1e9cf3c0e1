"""A fix changes a record only where it has to, in the record's own dialect."""

import copy
import json

import pytest
from msgspec.structs import replace

from inspector.logs.reader import read_logs
from inspector.logs.request import Breakpoint, HostedFields, Tier
from inspector.patching.fixed_log import Patcher
from inspector.patching.shown import edits_shown
from tests.harness import cli, read_lines, report, write_lines

RULES = " ".join(f"Rule {number} says to check order {number * 7} twice." for number in range(150))
MARK = {"type": "ephemeral"}
SCHEMA = {"type": "object", "properties": {"id": {"type": "string"}}}
NAMES = ("find", "get", "put")


def anthropic(system, names, question, result):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBOR"}}
    thinking = {"type": "thinking", "thinking": "Look.", "signature": "SIGNED"}
    answer = {"type": "tool_result", "tool_use_id": "c", "is_error": True, "content": result, "cache_control": MARK}
    body = {
        "model": "claude-sonnet-4-5",
        "max_tokens": 2000,
        "stop_sequences": ["END"],
        "tool_choice": {"type": "auto"},
        "tools": [{"name": name, "input_schema": SCHEMA, "input_examples": [{"id": name}]} for name in names],
        "system": [{"type": "text", "text": system, "cache_control": MARK}],
        "messages": [
            {"role": "user", "content": [image, {"type": "text", "text": question}]},
            {"role": "assistant", "content": [thinking, {"type": "tool_use", "id": "c", "name": "get", "input": {}}]},
            {"role": "user", "content": [answer]},
        ],
    }
    return {"custom_id": question, "params": body}


def openai(system, names, question, result):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBOR", "detail": "low"}}
    call = {"id": "c", "type": "function", "function": {"name": "get", "arguments": '{"id":"2"}'}}
    body = {
        "model": "ours",
        "response_format": {"type": "json_object"},
        "tools": [{"type": "function", "function": {"name": name}} for name in names],
        "messages": [
            {"role": "system", "content": system},
            {"role": "user", "name": "bob", "content": [image, {"type": "text", "text": question}]},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": result},
        ],
    }
    return {"custom_id": question, "method": "POST", "url": "/v1/chat/completions", "body": body}


def responses(system, names, question, result):
    image = {"type": "input_image", "image_url": "data:image/png;base64,iVBOR"}
    return {
        "model": "ours",
        "instructions": system,
        "tools": [{"type": "function", "name": name, "parameters": SCHEMA, "strict": True} for name in names],
        "input": [
            {"role": "user", "content": [image, {"type": "input_text", "text": question}]},
            {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "SIGNED"},
            {"type": "function_call", "id": "fc", "call_id": "c", "name": "get", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": result},
        ],
    }


def converse(system, names, question, result):
    point = {"cachePoint": {"type": "default"}}
    thinking = {"reasoningContent": {"reasoningText": {"text": "Look.", "signature": "SIGNED"}}}
    answer = {"toolResult": {"toolUseId": "c", "status": "error", "content": [{"text": result}]}}
    body = {
        "inferenceConfig": {"maxTokens": 2000},
        "toolConfig": {"tools": [{"toolSpec": {"name": name, "inputSchema": {"json": SCHEMA}}} for name in names]},
        "system": [{"text": system}, point],
        "messages": [
            {"role": "user", "content": [{"image": {"format": "png", "source": {"bytes": "iV"}}}, {"text": question}]},
            {"role": "assistant", "content": [thinking, {"toolUse": {"toolUseId": "c", "name": "get", "input": {}}}]},
            {"role": "user", "content": [answer, point]},
        ],
    }
    return {"url": "/model/anthropic.claude-sonnet-4-5-v1%3A0/converse", "request": body}


def gemini(system, names, question, result):
    first, *added = result.split("\n")
    answer = {"functionResponse": {"name": "get", "response": {"said": first}}}
    body = {
        "systemInstruction": {"parts": [{"text": system}]},
        "tools": [{"functionDeclarations": [{"name": name, "parameters": SCHEMA} for name in names]}],
        "generationConfig": {"temperature": 0},
        "contents": [
            {"role": "user", "parts": [{"inlineData": {"mimeType": "image/png", "data": "iV"}}, {"text": question}]},
            {"role": "model", "parts": [{"functionCall": {"name": "get", "args": {}}, "thoughtSignature": "OWN"}]},
            {"role": "user", "parts": [answer, *({"text": text} for text in added)]},
        ],
    }
    return {"url": "/v1/models/ours:generateContent", "request": body}


def ollama(system, names, question, result):
    body = {
        "model": "ours",
        "keep_alive": "5m",
        "tools": [{"type": "function", "function": {"name": name}} for name in names],
        "messages": [
            {"role": "system", "content": system},
            {"role": "user", "content": question, "images": ["iVBOR"]},
            {"role": "assistant", "tool_calls": [{"function": {"name": "get", "arguments": {"id": "2"}}}]},
            {"role": "tool", "tool_name": "get", "content": result},
        ],
    }
    return {"request": json.dumps(body)}


DIALECTS = [anthropic, openai, responses, converse, gemini, ollama]


def clocked(make, number=8):
    return [make(f"Time: 09:4{at}:0{at}\n{RULES}", NAMES, f"Where is order {at}?", "None.") for at in range(number)]


def patch(tmp_path, records, change):
    """The last record, with `change` made to its request. That is also given all the requests."""
    log = read_logs([str(write_lines(tmp_path / "log.jsonl", records))])
    patcher, logged = Patcher(log, lambda _: None), log.requests[-1]
    return patcher.fixed(dict(patcher.logged())[logged.index], logged, change(logged, log.requests)).record


def with_prompt(request, **changes):
    return replace(request, prompt=replace(request.prompt, **changes))


@pytest.mark.parametrize("make", DIALECTS)
def test_a_moved_clock_is_all_that_changes(tmp_path, make):
    log, fixed = write_lines(tmp_path / "log.jsonl", clocked(make)), tmp_path / "fixed.jsonl"
    before = report(log, "--cache", "vllm", "--write-fixed", fixed)
    assert read_lines(fixed)[3] == make(RULES, NAMES, "Where is order 3?", "None.\nTime: 09:43:03")
    assert report(fixed, "--cache", "vllm")["hit_rate"] == pytest.approx(before["hit_rate_after_all_fixes"], abs=0.02)


@pytest.mark.parametrize("make", DIALECTS)
def test_tools_and_turns_of_an_earlier_request_come_as_they_were_sent(tmp_path, make):
    earlier, later = make("Help.", NAMES, "Why?", "None."), make("Help.", ["put"], "Why?", "[cut]")
    later = json.loads(json.dumps(later).replace("iV", "other").replace("Look.", "").replace("SIGNED", ""))
    assert patch(tmp_path, [earlier, later], lambda logged, both: replace(logged, prompt=both[0].prompt)) == earlier


def test_a_reply_that_is_kept_has_its_signature(tmp_path):
    body = anthropic("Help.", NAMES, "Why?", "None.")["params"]
    first = {**body, "messages": body["messages"][:1]}
    stripped = copy.deepcopy(body)
    del stripped["messages"][1]["content"][0]

    def kept(logged, both):
        system, question, _, result = logged.prompt.messages
        return with_prompt(logged, messages=(system, question, both[0].output.message, result))

    assert patch(tmp_path, [{"request": first, "response": body["messages"][1]}, stripped], kept) == body


def test_marks_and_settings_are_written_in_converses_words(tmp_path):
    thinking = {"type": "enabled", "budget_tokens": 4000}
    points = (Breakpoint(None, ttl="1h"), Breakpoint(-3, part=0))
    hosted = HostedFields(points, parameters={"thinking": thinking, "tool_choice": {"auto": {}}})
    record = converse("Help.", NAMES, "Why?", "None.")
    changes = {"hosted": hosted, "model": "anthropic.claude-opus-4-5-v1:0", "tier": Tier("flex")}
    got = patch(tmp_path, [record], lambda logged, _: replace(logged, **changes))
    body = record["request"]
    body["toolConfig"]["tools"].append({"cachePoint": {"type": "default", "ttl": "1h"}})
    body["toolConfig"]["toolChoice"] = {"auto": {}}
    body["messages"][0]["content"].insert(1, body["system"].pop())
    body["messages"][2]["content"].pop()
    body |= {"additionalModelRequestFields": {"thinking": thinking}, "inferenceConfig": {"maxTokens": 6000}}
    body["serviceTier"] = {"type": "flex"}
    assert got == {"url": "/model/anthropic.claude-opus-4-5-v1%3A0/converse", "request": body}


def test_the_fixed_log_costs_what_was_promised_and_keeps_its_replies_and_bad_records(tmp_path):
    usage = {"input_tokens": 5, "cache_read_input_tokens": 0, "cache_creation_input_tokens": 2995, "output_tokens": 3}
    reply = {"type": "message", "content": [{"type": "text", "text": "Lost."}], "usage": usage}
    records = [
        {"timestamp": at, "request": one["params"], "response": reply} for at, one in enumerate(clocked(anthropic))
    ]
    refused = {**records[0], "response": {"type": "error", "error": {"type": "overloaded_error"}}}
    text = "".join(f"{line}\n" for line in (*map(json.dumps, [*records, refused]), '{"cut": "sho'))
    fixed = tmp_path / "fixed.jsonl"
    cost = json.loads(cli("analyze", "-", "--json", "--write-fixed", fixed, input=text).stdout)["cost"]
    lines = fixed.read_text().splitlines()
    assert lines[-2:] == text.splitlines()[-2:]
    usage = {"input_tokens": pytest.approx(3000, abs=5), "output_tokens": 3}
    assert json.loads(lines[0])["response"] == {**reply, "usage": usage}
    promised = cost["total"] - cost["saved_by_all_fixes"]
    assert report(fixed)["cost"]["total"] == pytest.approx(promised, rel=0.02)


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (lambda text: {"prompt": text, "logprobs": 2}, ()),
        (lambda text: {"prompt": [text, f"{text} Be brief."], "echo": True}, ()),
        (lambda text: {"row": 1, "data": {"asked": text}}, ("--field", "data.asked")),
    ],
)
def test_a_raw_prompt_stays_in_its_place(tmp_path, wrap, options):
    records = [wrap(f"Time: 09:4{at}:0{at}\n{RULES}") for at in range(8)]
    cli("analyze", write_lines(tmp_path / "log", records), *options, "--write-fixed", tmp_path / "fixed")
    written = (tmp_path / "fixed").read_text().splitlines()[3]
    assert json.loads(written.replace(r"\nTime: 09:43:03", "")) == wrap(RULES) != json.loads(written)


def chained(system_of, number=6):
    for at in range(number):
        parent = {"previous_response_id": f"resp_{at - 1}"} if at else {}
        body = {"model": "gpt-5", "instructions": system_of(at), "input": f"Where is order {at}?", **parent}
        said = {"type": "message", "id": f"msg_{at}", "role": "assistant", "content": f"Order {at} is lost."}
        yield {"timestamp": at, "request": body, "response": {"id": f"resp_{at}", "output": [said]}}


def test_a_chain_stays_a_chain(tmp_path):
    log = write_lines(tmp_path / "log", chained(lambda at: f"Time: 09:4{at}:0{at}\n{RULES}"))
    promised = report(log, "--write-fixed", tmp_path / "fixed")["hit_rate_after_all_fixes"]
    last = read_lines(tmp_path / "fixed")[-1]["request"]
    assert (last["previous_response_id"], last["input"]) == ("resp_4", "Where is order 5?\nTime: 09:45:05")
    assert report(tmp_path / "fixed")["hit_rate"] == promised


def test_a_chain_is_written_out_where_the_server_would_lack_its_history(tmp_path):
    got = patch(tmp_path, chained(lambda _: "Help.", 2), lambda logged, _: logged)["request"]
    assert "previous_response_id" not in got
    assert [item.get("id") or item["content"] for item in got["input"]] == [
        "Where is order 0?",
        "msg_0",
        "Where is order 1?",
    ]


def test_a_step_is_shown_in_the_logs_own_dialect(tmp_path):
    file = write_lines(tmp_path / "log.jsonl", clocked(converse))
    log = read_logs([str(file)])
    logged = log.requests[3]
    system, *turns = logged.prompt.messages
    added = {"role": "user", "content": "Hello.\x1b"}, {"role": "assistant", "content": "Hi."}
    after = with_prompt(
        logged, messages=({**system, "content": RULES}, *added, *turns), tools=logged.prompt.tools[::-1]
    )
    after = replace(after, hosted=replace(logged.hosted, breakpoints=logged.hosted.breakpoints[:1]))
    edits, more = edits_shown(log, logged, logged, after)
    assert [(edit.path, edit.old, edit.new) for edit in edits] == [
        ("toolConfig.tools", "find, get, put", "put, get, find"),
        ("system[0].text", "«Time: 09:43:03⏎»Rule 0 says to check order…", "«»Rule 0 says to check order…"),
        ("messages[0:2]", None, r'2 items, from {"role": "user", "content": [{"text": "Hello.\u001b"}]}'),
        ("messages[4].content[1]", '{"cachePoint": {"type": "default"}}', None),
    ]
    file.unlink()
    assert (more, edits_shown(log, logged, logged, after).edits[0].path) == (0, "tools")
