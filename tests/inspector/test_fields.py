"""Causes outside the text: the field whose changes go with the misses that the server reports."""

import json
import random

import pytest

from tests.harness import cli, per_request, report, write_lines
from tests.inspector.test_hosted_live import proxied
from tests.inspector.test_proxy import fetch
from tests.traffic import assistant, user

TURNS, CHATS = 6, 5


def words(seed, number):
    rng = random.Random(seed)
    return " ".join(rng.choices(["the", "red", "box", "goes", "to", "a", "new", "desk", "and", "old"], k=number))


def calls(sent=lambda at: {}, served=lambda at: {}, wrapper=lambda at: {}, misses=lambda at: False, model="gpt-4o"):
    """Chats, one after another. Each word is a token, and every call has fields that change for no reason."""
    for at in range(CHATS * TURNS):
        chat, turn = divmod(at, TURNS)
        messages = [{"role": "system", "content": words("rules", 1500)}, user(words(chat, 100))]
        for earlier in range(turn):
            messages += assistant(words(f"{chat} {earlier}", 100)), user(words(f"{earlier} {chat}", 100))
        size = 1600 + 200 * turn
        cached = 0 if not at or misses(at) else max(size - 200, 1500) // 128 * 128
        usage = {"prompt_tokens": size, "prompt_tokens_details": {"cached_tokens": cached}}
        decoys = {"max_tokens": 50 + at, "metadata": {"nonce": f"n{at}", "ticket": f"t{chat}"}}
        reply = {"id": f"r{at}", "usage": usage, "cache_state": "hit" if cached else "miss"}
        request = {"model": model, "messages": messages, **decoys, **sent(at)}
        yield {"timestamp": 10 * at, "request": request, "response": reply | served(at), **wrapper(at)}


@pytest.fixture
def blamed(tmp_path):
    def run(records, *options):
        summary = report(write_lines(tmp_path / "log.jsonl", records), *options)
        return [(finding["kind"], finding["where"]) for finding in summary["findings"]]

    return run


def always(at):
    return True


def flips(at):
    return at % 7 == 0


def rare(at):
    return at % 7 == 3


FORMS = {
    "prompt_cache_key": ("routing", {"sent": lambda at: {"prompt_cache_key": f"k{at}"}, "misses": always}),
    "response.provider": ("routing", {"served": lambda at: {"provider": "ABC"[at % 3]}, "misses": always}),
    "route.apiKeyHash": ("routing", {"wrapper": lambda at: {"route": {"apiKeyHash": at // 7}}, "misses": flips}),
    "response.headers.x-ms-region": (
        "routing",
        {"served": lambda at: {"headers": {"x-ms-region": "AB"[at // 7 % 2]}}, "misses": flips},
    ),
    "extra.lane": ("setting_changed", {"sent": lambda at: {"extra": {"lane": at // 7 % 2}}, "misses": flips}),
    "audit": ("setting_changed", {"sent": lambda at: {"audit": True} if rare(at) else {}, "misses": rare}),
    "sticky": ("setting_changed", {"sent": lambda at: {} if rare(at) else {"sticky": True}, "misses": rare}),
    "pool": ("setting_changed", {"wrapper": lambda at: {"pool": "spot" if rare(at) else "main"}, "misses": rare}),
}


@pytest.mark.parametrize("path", FORMS)
def test_the_field_that_goes_with_the_misses_is_named(blamed, path):
    kind, form = FORMS[path]
    assert blamed(calls(**form)) == [(kind, path)]


@pytest.mark.parametrize(
    "form",
    [
        {"sent": lambda at: {"prompt_cache_key": f"k{at}"}},
        {"misses": always},
        {"misses": lambda at: at % TURNS == 0},
        {"misses": lambda at: at in (2, 9, 10, 17, 23, 27), "served": lambda at: {"provider": "AB"[at // 2 % 2]}},
    ],
    ids=["all hit", "all miss", "each chat starts cold", "noise"],
)
def test_a_field_that_only_goes_along_is_not_blamed(blamed, form):
    assert blamed(calls(**form)) == []


def test_two_causes_are_two_findings(blamed):
    form = {"sent": lambda at: {"audit": rare(at)}, "served": lambda at: {"host": at // 7}}
    found = blamed(calls(**form, misses=lambda at: flips(at) or rare(at)))
    assert sorted(found) == [("routing", "response.host"), ("setting_changed", "audit")]


@pytest.mark.parametrize(
    ("path", "sent"),
    [
        ("prompt_logprobs", lambda at: {"prompt_logprobs": 0}),
        ("echo", lambda at: {"echo": True, "logprobs": 1}),
        ("options.num_ctx", lambda at: {"options": {"num_ctx": 4096 + at}}),
        ("keep_alive", lambda at: {"keep_alive": 0}),
        (None, lambda at: {"echo": True, "response_format": {"type": "json_schema", "name": at}}),
    ],
)
def test_with_no_hit_at_all_only_a_field_known_to_matter_to_that_cache_is_blamed(blamed, path, sent):
    assert blamed(calls(sent, misses=always, model="ours")) == ([("setting_changed", path)] if path else [])


def test_the_verdict_and_each_request_have_the_cause(tmp_path):
    log = write_lines(tmp_path / "log.jsonl", calls(**FORMS["response.provider"][1]))
    summary = report(log)
    [finding] = summary["findings"]
    assert "The gap goes with response.provider" in summary["verdict"]
    assert (finding["lost_tokens"], "likely cause" in finding["detail"]) == (summary["cached_tokens"], True)
    assert finding["evidence"] == ["response.provider: «B»", "response.provider: «C»"]
    assert [line["cause"] for line in per_request(tmp_path, log)[:3]] == [None, "routing", "routing"]
    assert "served by different providers" in " ".join(cli("explain", log, "3").output.split())
    assert "«" not in cli("analyze", log, "--redact").output


def test_an_archives_key_is_blamed_and_never_shown(tmp_path):
    def entry(at, call):
        headers = [{"name": "Authorization", "value": f"Bearer secret-{at % 2}"}]
        request = {"url": "https://api.openai.com/v1/chat/completions", "headers": headers}
        request["postData"] = {"text": json.dumps(call["request"])}
        return {"request": request, "response": {"status": 200, "content": {"text": json.dumps(call["response"])}}}

    entries = [entry(at, call) for at, call in enumerate(calls(misses=always))]
    summary = report(write_lines(tmp_path / "log.har", [{"log": {"entries": entries}}]))
    assert [finding["where"] for finding in summary["findings"]] == ["headers.authorization"]
    assert "secret" not in json.dumps(summary["findings"])


@pytest.mark.parametrize(
    ("cached", "found"), [(0, [("setting_changed", "generationConfig.responseSchema")]), (2300, [])]
)
def test_geminis_shared_prefix_is_what_could_have_hit(blamed, cached, found):
    def call(at):
        config = {"responseSchema": {"properties": {f"field{at}": {"type": "string"}}}}
        request = {"contents": [{"parts": [{"text": f"{words(0, 2500)} {at}"}]}], "generationConfig": config}
        usage = {"promptTokenCount": 2510, "cachedContentTokenCount": cached}
        return {"model": "gemini-2.5-flash", "request": request, "response": {"usageMetadata": usage}}

    assert blamed(map(call, range(6))) == found


def test_deepseek_reads_its_tools_after_the_system_prompt(blamed):
    tools = [{"type": "function", "function": {"name": "find", "description": words("tool", 1500)}}]
    systems = ({"role": "system", "content": f"{words(0, 300)}.\nYou are in /srv/jobs/{at}/."} for at in range(8))
    bodies = ({"model": "deepseek-chat", "tools": tools, "messages": [system, user("Go.")]} for system in systems)
    assert blamed(bodies)[0] == ("volatile_value", "messages[0].content")


def test_a_link_that_is_signed_anew_is_fixed_by_sending_it_as_it_was(tmp_path):
    def turn(at):
        image = {"type": "image_url", "image_url": {"url": f"https://example.com/a.png?Expires={at}&Signature=s{at}"}}
        messages = [user([{"type": "text", "text": words(0, 1200)}, image])]
        for earlier in range(at):
            messages += assistant(words(f"a{earlier}", 200)), user(words(f"q{earlier}", 50))
        return {"model": "gpt-4o", "messages": messages}

    [finding] = report(write_lines(tmp_path / "log.jsonl", map(turn, range(6))))["findings"]
    assert "signed anew" in finding["title"]
    assert finding["saved_tokens"] >= finding["lost_tokens"]


def test_the_proxy_and_its_recording_give_the_same_cause(tmp_path):
    records = list(calls(**FORMS["response.provider"][1]))[:TURNS]
    replies = (record["response"] for record in records)

    def client(front):
        for record in records:
            fetch(front, "/v1/chat/completions", json.dumps(record["request"]).encode())
        return len(records)

    lines = proxied(tmp_path, lambda request: request.reply(next(replies)), client)[1]
    assert lines[-1]["cause"] == "routing"
