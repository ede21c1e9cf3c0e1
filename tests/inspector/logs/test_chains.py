"""Records that belong together: calls whose history is on the server, and a batch's input and output."""

import pytest

from engine.text.chat import content_text
from inspector.logs.reader import read_logs
from inspector.logs.request import LOGGED_AT, is_inherited
from tests.harness import DATA, read_lines, report, write_lines

CLOCK = DATA / "sdk-agent" / "previous_response_id.jsonl.gz"


def said(text, **more):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}], **more}


def call(name, parent=None, *, output=None, tokens=20, **body):
    reply = {"id": name, "output": output or [said(name.upper())], "usage": {"input_tokens": tokens}}
    return {"request": {"model": "gpt-5", "input": name, "previous_response_id": parent, **body}, "response": reply}


def claude(name, parent=None, **body):
    thread = {"type": "continue", "previous_message_id": parent} if parent else {"type": "create"}
    asked = [{"role": "user", "content": [{"type": "text", "text": name, "cache_control": {"type": "ephemeral"}}]}]
    reply = {"id": name, "type": "message", "role": "assistant", "content": [{"type": "text", "text": name.upper()}]}
    request = {"model": "claude-opus-5-5", "max_tokens": 9, "messages": asked, "thread": thread, **body}
    return {"request": request, "response": reply}


@pytest.fixture
def read(tmp_path):
    def run(*files):
        return read_logs([str(write_lines(tmp_path / f"{at}.jsonl", lines)) for at, lines in enumerate(files)])

    return run


def prompts(log):
    """None for one that is partial."""
    return [
        None if one.is_partial else " ".join(content_text(m.get("content") or "") for m in one.prompt.messages)
        for one in log.requests
    ]


def test_a_call_has_its_parents_input_and_reply_but_not_its_instructions_or_tools(read):
    tools = [{"type": "function", "name": "find"}]
    log = read([call("a", instructions="Old", tools=tools), call("b", "a", instructions="New"), call("c", "b")])
    assert prompts(log) == ["Old a", "New a A b", "a A b B c"]
    assert not log.requests[1].prompt.tools
    own = [message[LOGGED_AT] for message in log.requests[1].prompt.messages if not is_inherited(message)]
    assert own == ["instructions", "input[0].content"]


def test_all_of_a_reply_is_history(read):
    calls = {"type": "function_call", "call_id": "1", "name": "find", "arguments": "{}"}
    log = read([call("a", output=[said("One"), said("Two"), calls]), call("b", "a")])
    assert prompts(log) == ["a", "a One Two b"]
    assert log.requests[1].prompt.messages[2]["tool_calls"][0]["id"] == "1"


def test_chains_branch_cross_files_and_replay_parents_first(read):
    log = read([call("d", "b"), call("b", "a")], [call("c", "a"), call("a")])
    assert prompts(log) == ["a", "a A b", "a A b B d", "a A c"]


@pytest.mark.parametrize(
    "records",
    [
        [call("b", "a"), call("c", "b")],
        [call("b", "c"), call("c", "b")],
        [call("b", "b"), call("c", "b")],
        [call("a") | {"response": {"id": "a", "status": "queued", "output": []}}, call("b", "a"), call("c", "b")],
        [call("a", prompt={"id": "stored"}), call("b", "a"), call("c", "b")],
        [call("b", conversation="v", tokens=900), call("c", conversation="v")],
        [call("b", input=[{"type": "item_reference", "id": "gone"}]), call("c", "b")],
        [claude("a", system="Rules"), claude("b", "a"), claude("c", "b")],
    ],
    ids=["no parent", "cycle", "own parent", "no reply", "partial parent", "under way", "no item", "system left out"],
)
def test_a_call_stays_partial_with_its_descendants(records, read):
    assert prompts(read(records))[-2:] == [None, None]


def test_an_id_that_is_given_out_again_means_its_latest_reply(read):
    log = read([call("a"), call("b", "a"), call("a", input="again"), call("c", "a")])
    assert prompts(log)[1::2] == ["a A b", "again A c"]


def test_a_conversation_is_rebuilt_from_its_start(read):
    log = read([call("a", conversation="v"), call("x", conversation="w"), call("b", conversation={"id": "v"})])
    assert prompts(log) == ["a", "x", "a A b"]


def test_a_reference_is_replaced_by_its_item(read):
    items = [{"role": "user", "content": "a"}, {"type": "item_reference", "id": "m"}, {"role": "user", "content": "b"}]
    log = read([call("a", output=[said("A", id="m")]), call("b", input=items), call("c", "b")])
    assert prompts(log) == ["a", "a A b", "a A b B c"]
    assert list(map(is_inherited, log.requests[1].prompt.messages)) == [False, True, False]


def test_a_thread_has_only_the_breakpoints_of_its_last_turn(read):
    log = read([claude("a", system="S"), claude("b", "a", system="S"), claude("c", "b", system="S")])
    assert prompts(log)[-1] == "S a A b B c"
    assert [mark.message for mark in log.requests[-1].hosted.breakpoints] == [-1]


def test_a_chain_may_be_longer_than_pythons_stack(read):
    log = read([call(f"r{at}", f"r{at - 1}" if at else None) for at in reversed(range(1100))])
    assert len(log.requests[-1].prompt.messages) == 2199


def test_chains_without_their_first_calls_are_counted_from_usage(tmp_path):
    later = [record for record in read_lines(CLOCK) if "previous_response_id" in record["request"]]
    assert report(write_lines(tmp_path / "log", later))["basis"] == "usage"


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_a_batchs_replies_join_their_requests(provider, read):
    inputs, outputs = [], []
    for name, tokens in (("a", 10), ("b", 20), ("c", 30)):
        body = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": name}]}
        if provider == "openai":
            reply = {"choices": [{"message": {"content": name.upper()}}], "usage": {"prompt_tokens": tokens}}
            inputs.append({"custom_id": name, "url": "/v1/chat/completions", "body": body})
            outputs.append({"id": "1", "custom_id": name, "response": {"status_code": 200, "body": reply}})
        else:
            reply = {"type": "message", "content": name.upper(), "usage": {"input_tokens": tokens}}
            inputs.append({"custom_id": name, "params": body})
            outputs.append({"custom_id": name, "result": {"type": "succeeded", "message": reply}})
    log = read(outputs[::-1], inputs[:2])
    joined = [
        (one.reported_prompt_tokens, one.output.message["content"], one.tier.service_tier) for one in log.requests
    ]
    assert joined == [(10, "A", "batch"), (20, "B", "batch")]
    assert [one.reported_prompt_tokens for one in log.promptless] == [30]


@pytest.mark.parametrize(
    ("delimiter", "cell", "tokens"),
    [
        *((",", '"12,345"', 12_345), ("\t", "1,234,567", 1_234_567), (";", "12.345", 12_345), (";", "12 345", 12_345)),
        *((",", "12.345", None), (";", "12,345", None), (",", '"12,34"', None)),
    ],
)
def test_a_tables_counts_may_have_thousands_separators(delimiter, cell, tokens, tmp_path):
    rows = [("prompt_tokens", "cached_tokens"), ("9", "0"), (cell, "0")]
    (tmp_path / "a.csv").write_text("\n".join(map(delimiter.join, rows)))
    log = read_logs([str(tmp_path / "a.csv")])
    assert [one.reported_prompt_tokens for one in log.promptless] == ([9, tokens] if tokens else [9])
