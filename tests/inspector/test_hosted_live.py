"""On a hosted cache too, the proxy and `watch` give the figures and findings of `analyze`."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from inspector.logs.samples import sample_path
from tests.harness import DATA, cli, per_request, read_lines, report, write_lines
from tests.inspector.test_hosted import MARK, claude, every, questions, text
from tests.inspector.test_proxy import begin_stream, event, fetch
from tests.servers import http_server, proxy
from tests.traffic import Writer, assistant, user

AGENT = DATA / "sdk-agent"


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """No tokenizer is saved, and none can be downloaded."""
    for name, value in {"HF_HOME": tmp_path, "PREFIX_INSPECT_CACHE": tmp_path, "HF_HUB_OFFLINE": 1}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)


def agreed(folder, recording, log, *options):
    """The report and lines of `analyze`, once the recording's are seen to equal them."""
    result = cli("replay", recording, "--per-request", folder / "replayed.jsonl", "--json")
    live, analyzed = read_lines(folder / "replayed.jsonl"), per_request(folder, log, *options)
    for line in (*live, *analyzed):
        del line["file"], line["line"]
    assert live == analyzed
    [cache], summary = json.loads(result.stdout)["sources"][0]["caches"], report(log, *options)
    # A recording lacks the records that a step's edits are shown on.
    assert (cache["cache"], cache["findings"]) == (
        summary["cache"],
        [one | {"edits": []} for one in summary["findings"]],
    )
    return summary, analyzed


def proxied(folder, upstream, client, *options):
    """`client` returns how many calls it made. What the proxy printed of them is returned too."""

    def handle(request):
        return request.reply({}, 404) if request.command == "GET" else upstream(request)

    with (
        http_server(handle) as url,
        proxy(url, "--log", folder / "log", "--record", folder / "rec", *options) as front,
    ):
        awaited, printed = {f"#{index}" for index in range(client(front))}, []
        while awaited:
            printed.append(front.stdout.readline().strip())
            awaited.discard(printed[-1].split()[0])
    return *agreed(folder, folder / "rec", folder / "log", *options), printed


def played(folder, name, *options):
    """Sends a log's calls again, to an upstream that gives the log's replies."""
    records = read_lines(AGENT / f"{name}.jsonl.gz")
    replies = iter(records)

    def client(front):
        for record in records:
            fetch(front, record["url"], json.dumps(record["request"]).encode())
        return len(records)

    return proxied(folder, lambda request: request.reply(next(replies).get("response", {})), client, *options)


def test_claude_traffic_with_no_breakpoint_reads_nothing_and_has_its_cause(tmp_path):
    summary, lines, printed = played(tmp_path, "no_breakpoints")
    assert (summary["cache"], summary["hit_rate"]) == ("anthropic", 0)
    assert [(one["kind"], one["lost_tokens"]) for one in summary["findings"]] == [("breakpoint", 125_569)]
    assert [line["cause"] for line in lines] == [None] + ["breakpoint"] * 19
    assert "  4,768 tokens  read 0, written 0, plain 4,768  $0.014  breakpoint: " in printed[1]


def test_several_faults_have_the_order_and_prices_of_analyze(tmp_path):
    summary, lines, _ = played(tmp_path, "four_faults")
    assert (len(lines), summary["cache"]) == (40, "anthropic")
    assert {"volatile_value", "unstable_order", "history_rewritten"} <= {one["kind"] for one in summary["findings"]}
    assert all(one["lost_cost"] > 0 for one in summary["findings"])


@pytest.mark.parametrize(("cache", "hits"), [("openai", 11), ("deepseek", 10)])
def test_the_proxy_follows_the_cache_that_is_named(cache, hits, tmp_path):
    summary, lines, _ = played(tmp_path, "converse_stream", "--cache", cache)
    assert (summary["cache"], sum(line["cached_tokens"] > 0 for line in lines)) == (cache, hits)


def test_calls_with_no_reply_follow_their_providers_rules(tmp_path):
    summary, lines, _ = played(tmp_path, "converse_stream")
    assert (len(lines), summary["hit_rate"], summary["findings"][0]["kind"]) == (12, 0, "breakpoint")


def test_calls_that_cannot_be_replayed_are_counted_from_their_usage(tmp_path):
    summary, _, printed = played(tmp_path, "gemini")
    assert (summary["basis"], summary["prompt_tokens"], summary["cached_tokens"]) == ("usage", 39_477, 0)
    assert "predicted" not in printed[-1]


def test_chained_calls_are_rebuilt_and_logged_as_they_were_sent(tmp_path):
    summary, _, _ = played(tmp_path, "previous_response_id")
    assert (summary["cached_tokens"], summary["prompt_tokens"]) == (15_360, 108_877)
    assert [(one["kind"], one["saved_tokens"]) for one in summary["findings"]] == [("volatile_value", 78_187)]
    assert len(read_lines(tmp_path / "log")[-1]["request"]["input"]) == 1


def test_a_thread_goes_on_before_its_parents_stream_is_closed(tmp_path):
    def upstream(request):
        name = json.loads(request.body)["messages"][0]["content"]
        begin_stream(
            request, {"type": "message_start", "message": {"id": name, "type": "message", "role": "assistant"}}
        )
        request.wfile.write(event({"type": "content_block_start", "content_block": {"type": "text", "text": "Yes"}}))
        if name == "first":
            answered.set()
            continued.wait()
        else:
            continued.set()
        time.sleep(0.05 if name == "first" else 0.4)
        request.wfile.write(b"0\r\n\r\n")

    def client(front):
        def send(name, **thread):
            body = claude(name) | {"messages": [user(name)], "stream": True, "thread": thread}
            fetch(front, "/v1/messages", json.dumps(body).encode())

        with ThreadPoolExecutor() as pool:
            pool.submit(send, "first", type="create")
            answered.wait()
            send("second", type="continue", previous_message_id="first")
        return 2

    answered, continued = Event(), Event()
    _, [first, second], _ = proxied(tmp_path, upstream, client)
    assert second["prompt_tokens"] > first["prompt_tokens"]


def test_clients_that_overlap_stream_and_are_refused(tmp_path):
    def upstream(request):
        body = json.loads(request.body)
        script = body["metadata"]
        usage = {"input_tokens": 3, "cache_creation_input_tokens": len(request.body) // 4, "cache_read_input_tokens": 0}
        message = {"type": "message", "role": "assistant", "content": [], "usage": usage}
        time.sleep(script["seconds"])
        if script["refused"]:
            request.reply({"error": {"message": "Slow down"}}, 429)
        elif body["stream"]:
            begin_stream(request, {"type": "message_start", "message": message})
            time.sleep(script["seconds"])
            block = {"type": "content_block_start", "index": 0, "content_block": text("Yes.")}
            request.wfile.write(event(block) + event({"type": "message_stop"}) + b"0\r\n\r\n")
        else:
            request.reply(message | {"content": [text("Yes.")]})

    def talk(front, seed):
        writer, history = Writer(seed), []
        for turn in range(5):
            asked = writer.question()
            for refused in (True, False) if turn == seed else (False,):
                script = {"seconds": writer.rng.random() / 20, "refused": refused}
                body = claude([*history, user([text(asked, MARK)])], stream=seed % 2 == 0, metadata=script)
                fetch(front, "/v1/messages", json.dumps(body).encode())
            history += [user([text(asked)]), assistant([text("Yes.")])]

    def clients(front):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda seed: talk(front, seed), range(1, 7)))
        return 34

    summary, lines, _ = proxied(tmp_path, upstream, clients)
    assert (summary["cache"], len(lines), len(summary["skipped"])) == ("anthropic", 30, 4)
    assert sum(line["cached_tokens"] > 0 for line in lines) >= 24


def test_a_long_run_of_errors_and_a_late_call_with_no_usage(tmp_path):
    """Both come after the replies that choose the cache."""
    served = {"type": "message", "content": [], "usage": {"input_tokens": 9, "cache_creation_input_tokens": 0}}
    replies = [({"error": "Overloaded"}, 529)] * 205 + [(served, 200)] * 205 + [({}, 200)]
    left = iter(replies)

    def upstream(request):
        request.reply({}, 404) if request.command == "GET" else request.reply(*next(left))

    with http_server(upstream) as url, proxy(url, "--log", tmp_path / "log", "--record", tmp_path / "rec") as front:
        for _ in replies:
            fetch(front, "/v1/messages", json.dumps(claude("Hi", rules="Be brief.")).encode())
        while not front.stdout.readline().startswith("#410 "):
            assert front.poll() is None
    summary, lines = agreed(tmp_path, tmp_path / "rec", tmp_path / "log")
    assert (summary["cache"], len(lines), lines[-1]["prompt_tokens"] > 0) == ("anthropic", 206, True)


@pytest.fixture
def watched(tmp_path, monkeypatch):
    """Runs the command, with a loop that plays the log in place of the screen."""

    def play(monitor, theme, sender):
        sender.start()
        while monitor.pump():
            pass

    monkeypatch.setattr("inspector.cli.screen.need_terminal", lambda **_: None)
    monkeypatch.setattr("inspector.cli.screen.run", play)

    def run(log, *options):
        result = cli("watch", log, "--interval", 0, "--record", tmp_path / "rec", *options)
        assert result.exit_code == 0, result.output
        return agreed(tmp_path, tmp_path / "rec", log, *options)[0]

    return run


@pytest.mark.parametrize(
    ("log", "cache", "kinds"),
    [
        (sample_path("misplaced_mark"), "anthropic", ["breakpoint"]),
        (AGENT / "no_breakpoints.jsonl.gz", "anthropic", ["breakpoint"]),
        (AGENT / "gemini.jsonl.gz", None, ["volatile_value"]),
    ],
    ids=["misplaced_mark", "no_breakpoints", "usage"],
)
def test_watch_chooses_the_cache_as_analyze_does(log, cache, kinds, watched):
    summary = watched(log)
    assert (summary["cache"], [one["kind"] for one in summary["findings"]]) == (cache, kinds)


def test_watch_goes_by_the_logs_clock_and_not_by_its_own(watched, tmp_path):
    log = write_lines(tmp_path / "log", every(400, map(claude, questions(20))))
    assert [one["kind"] for one in watched(log, "--cache", "anthropic")["findings"]] == ["expiry"]


def test_a_model_that_only_its_reply_shows_to_be_hosted_is_inspected_offline(tmp_path):
    def upstream(request):
        time.sleep(0.3)
        usage = {"input_tokens": 9, "cache_creation_input_tokens": 0}
        request.reply({"type": "message", "model": "claude-sonnet-4-6", "usage": usage})

    def client(front):
        fetch(front, "/v1/messages", json.dumps(claude("Hi", model="our-deployment")).encode())
        return 1

    assert proxied(tmp_path, upstream, client)[0]["cache"] == "anthropic"
