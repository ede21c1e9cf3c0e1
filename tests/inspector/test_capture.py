"""`capture()`, the pytest fixture and the gate on findings, with the providers' own SDKs."""

import asyncio
import json
import os
import re
import subprocess
import sys

import pytest

import inspector
from tests.harness import cli, report, write_lines
from tests.inspector.test_hosted import MARK, RULES, START, claude, questions, text
from tests.stand_in import TEXT, provider, reply_to
from tests.traffic import assistant, system, user

KEY, CLAUDE = "made-up-key-5f2a", "claude-sonnet-4-6"


@pytest.fixture(autouse=True)
def no_account(monkeypatch, tmp_path):
    for name in [*os.environ]:
        if re.match("OPENAI|ANTHROPIC|CLAUDE|GOOGLE|GEMINI|AWS|AZURE|LANG(CHAIN|SMITH)|.*_proxy$", name, re.IGNORECASE):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(scope="module")
def served():
    with provider() as server:
        yield server


def turns(has_clock=False, count=3):
    """Each is a system prompt and a history."""
    history = []
    for at, asked in enumerate(questions(count)):
        history = [*history, assistant(TEXT), user(asked)] if history else [user(asked)]
        yield (f"Time: 10:0{at}:00\n" if has_clock else "") + RULES, history


def to_claude(rules, history):
    marked = [*history[:-1], user([text(history[-1]["content"], MARK)])]
    return {"model": CLAUDE, "max_tokens": 9, "system": [text(rules, MARK)], "messages": marked}


def anthropic_client(url, **options):
    from anthropic import Anthropic

    return Anthropic(base_url=url, api_key=KEY, max_retries=0, **options)


def by_anthropic(url, rules, history):
    yield anthropic_client(url).messages.create(**to_claude(rules, history)).content[0].text
    with anthropic_client(url).messages.stream(**to_claude(rules, history)) as stream:
        yield stream.get_final_text()


def by_openai(url, rules, history):
    from openai import AsyncOpenAI, OpenAI

    async def streamed():
        async with AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY) as client:
            chunks = await client.chat.completions.create(
                model="gpt-5", messages=[system(rules), *history], stream=True
            )
            return "".join([chunk.choices[0].delta.content async for chunk in chunks])

    yield asyncio.run(streamed())
    client = OpenAI(base_url=f"{url}/v1", api_key=KEY)
    yield client.responses.create(model="gpt-5", instructions=rules, input=history).output_text


def by_google(url, rules, history):
    from google import genai

    client, contents = genai.Client(api_key=KEY, http_options={"base_url": url}), history[-1]["content"]
    call = {"model": "gemini-2.5-flash", "contents": contents, "config": {"system_instruction": rules}}

    async def sent():
        async with client.aio as models:
            chunks = [chunk.text async for chunk in await models.models.generate_content_stream(**call)]
            return "".join(chunks), (await models.models.generate_content(**call)).text

    yield client.models.generate_content(**call).text
    yield from asyncio.run(sent())


def by_boto(url, rules, history):
    import boto3

    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": KEY}
    client = boto3.Session(region_name="us-east-1", **keys).client("bedrock-runtime", endpoint_url=url)
    model, messages = f"us.anthropic.{CLAUDE}", [{**one, "content": [{"text": one["content"]}]} for one in history]
    call = {"modelId": model, "system": [{"text": rules}], "messages": messages}
    yield client.converse(**call)["output"]["message"]["content"][0]["text"]
    yield list(client.converse_stream(**call)["stream"])[1]["contentBlockDelta"]["delta"]["text"]
    body = {key: value for key, value in to_claude(rules, history).items() if key != "model"}
    call = {"modelId": model, "body": json.dumps(body | {"anthropic_version": "bedrock-2023-05-31"})}
    yield json.load(client.invoke_model(**call)["body"])["content"][0]["text"]
    yield json.loads(list(client.invoke_model_with_response_stream(**call)["body"])[2]["chunk"]["bytes"])["delta"][
        "text"
    ]


def by_langchain(url, rules, history):
    from langchain_anthropic import ChatAnthropic

    yield ChatAnthropic(model=CLAUDE, base_url=url, api_key=KEY).invoke([system(rules), *history]).text


def by_requests(url, rules, history):
    import requests

    for stream in (False, True):
        reply = requests.post(f"{url}/v1/messages?key={KEY}", json=to_claude(rules, history), stream=stream)
        yield reply.json()["content"][0]["text"]


@pytest.mark.parametrize("send", [by_anthropic, by_openai, by_google, by_boto, by_langchain, by_requests])
def test_each_call_is_seen_once_as_it_was_sent_and_with_its_reply(send, served):
    [*_, (rules, history)] = turns()
    served.requests.clear()
    with inspector.capture() as calls:
        replies = list(send(served.url, rules, history))
    assert replies == [TEXT] * len(served.requests)
    assert [record["request"] for record in calls.records] == [json.loads(one.body) for one in served.requests]
    assert all(TEXT in json.dumps(record["response"]) for record in calls.records)
    assert KEY not in json.dumps(calls.records)
    assert calls.report().requests == len(replies)


def test_a_failure_explains_itself_and_a_meant_break_can_be_allowed(served):
    with inspector.capture() as calls:
        for turn in turns(has_clock=True):
            anthropic_client(served.url).messages.create(**to_claude(*turn))
    with pytest.raises(AssertionError) as failure:
        calls.assert_no_findings()
    for part in ("#0  Time: «10:00:00»", "#1  Time: «10:01:00»", "system[0].text", "of the bill", "Fix: Move"):
        assert part in str(failure.value)
    for allow in ("volatile_value", "system", ["tools", "system[*].text"]):
        calls.assert_no_findings(allow=allow)
    with pytest.raises(AssertionError):
        calls.assert_no_findings(allow=["compaction", "messages", "sys"])


@pytest.mark.parametrize("has_clock", [False, True])
def test_calls_are_seen_under_a_mock_transport_and_a_cassette(has_clock, served, tmp_path):
    import httpx2
    import vcr

    def mocked(request):
        kind, reply = reply_to(request.url.path, json.loads(request.content))
        return httpx2.Response(200, headers={"content-type": kind}, content=reply)

    with inspector.capture() as under_mock:
        client = anthropic_client(None, http_client=httpx2.Client(transport=httpx2.MockTransport(mocked)))
        for turn in turns(has_clock):
            client.messages.create(**to_claude(*turn) | {"model": "a-made-up-name"})
    for mode in ("once", "none"):
        served.requests.clear()
        with inspector.capture() as played, vcr.use_cassette(tmp_path / "calls.yaml", record_mode=mode):
            for turn in turns(has_clock):
                assert list(by_anthropic(served.url, *turn)) == [TEXT, TEXT]
    assert served.requests == []
    for calls, number in ((under_mock, 3), (played, 6)):
        found = calls.report()
        assert (found.requests, found.json["cache"], len(found.findings)) == (number, "anthropic", has_clock)


def test_nothing_stays_patched_and_no_call_is_no_pass(served):
    import httpx2
    import requests

    before = httpx2.Client.send, requests.Session.send
    with pytest.raises(KeyError), inspector.capture() as outer:
        with inspector.capture() as inner:
            requests.post(f"{served.url}/channels/1/messages", json={"text": "No model's."})
        list(by_requests(served.url, *next(turns())))
        raise KeyError
    assert ((httpx2.Client.send, requests.Session.send), len(outer.records)) == (before, 2)
    with pytest.raises(AssertionError, match="No model call was seen"):
        inner.assert_no_findings()


def test_the_fixture_is_there_and_costs_a_run_without_it_nothing(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\n"
        "def test_light(): assert [m for m in sys.modules if m.startswith(('inspector.', 'engine'))] == "
        "['inspector.pytest_plugin']\n"
        "def test_fixture(prefix_cache): prefix_cache.assert_no_findings()\n"
    )
    run = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert ("1 failed, 1 passed" in run.stdout, "No model call was seen" in run.stdout) == (True, True)


@pytest.mark.parametrize("usage", [None, 0, 10, 900, 1500])
@pytest.mark.parametrize("rules", [RULES, RULES[:3000], "Be brief."], ids=["long", "near the minimum", "short"])
def test_a_healthy_unit_test_passes_the_gate(usage, rules, tmp_path):
    chat = [to_claude(rules, history) for _, history in turns(count=4)]
    reply = {"type": "message", "content": [text(TEXT)]}
    reply["usage"] = {"input_tokens": usage, "cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}
    for bodies in (chat, [claude(asked, rules=rules) for asked in questions(4)]):
        records = [{"request": body, "timestamp": START + 4e-5 * at} for at, body in enumerate(bodies)]
        log = write_lines(
            tmp_path / "log.jsonl", [one | ({} if usage is None else {"response": reply}) for one in records]
        )
        result = cli("analyze", log, "--fail-on-findings")
        assert result.exit_code == 0, result.stderr


def test_three_requests_are_enough_to_fail_the_gate(tmp_path):
    bodies = [to_claude(*turn) | {"tools": [{"name": "look", "input_schema": {}}]} for turn in turns()]
    bodies[2]["tools"] = [{"name": "find", "input_schema": {}}]
    log = write_lines(tmp_path / "log.jsonl", bodies)
    assert [one["kind"] for one in report(log)["findings"]] == ["tool_set_changed"]
    codes = [cli("analyze", log, "--fail-on-findings", *more).exit_code for more in ((), ("--allow", "tools"))]
    assert codes == [1, 0]


@pytest.mark.parametrize("usage", [10, 2000], ids=["stub", "real"])
@pytest.mark.parametrize("has_clock", [False, True])
def test_geminis_prompts_are_guarded_too(has_clock, usage, tmp_path):
    records = [
        {
            "url": "/v1beta/models/gemini-2.5-flash:generateContent",
            "request": {"systemInstruction": {"parts": [{"text": rules}]}, "contents": [{"parts": [{"text": asked}]}]},
            "response": {"usageMetadata": {"promptTokenCount": usage + len(asked) // 9}},
        }
        for (rules, _), asked in zip(turns(has_clock), questions(3), strict=True)
    ]
    kinds = [one["kind"] for one in report(write_lines(tmp_path / "log.jsonl", records))["findings"]]
    assert kinds == (["volatile_value"] if has_clock else [])
