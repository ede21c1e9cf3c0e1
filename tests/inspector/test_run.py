"""`run`, with a new home and a stand-in for every provider that is called. Default addresses are checked as data."""

import json
import os
import pty
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from inspector.sources.proxy import base_urls
from inspector.sources.proxy.routes import ANTHROPIC, BEDROCK, Route
from tests.harness import read_lines, report
from tests.stand_in import provider

RUN = [sys.executable, "-m", "inspector", "run"]
POST = """
import json, os, urllib.request
def post(system):
    body = {"model": "gpt-5", "messages": [{"role": "system", "content": system + "Answer with care. " * 600}]}
    body["messages"].append({"role": "user", "content": "Why?"})
    urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json.dumps(body).encode()).read()
"""


@pytest.fixture
def started(tmp_path):
    def start(*arguments, stdin=subprocess.PIPE, before=(), **variables):
        environment = {name: value for name, value in os.environ.items() if name in ("PATH", "PYTHONPATH")}
        environment |= {"HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "AWS_EC2_METADATA_DISABLED": "true", **variables}
        environment["HF_HOME"] = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        return subprocess.Popen([*before, *RUN, *arguments], env=environment, cwd=tmp_path, stdin=stdin, **options)

    return start


def ended(process, typed=None):
    out, errors = process.communicate(typed)
    return process.returncode, out, errors


def test_each_sdks_calls_go_where_they_would_have_gone_and_into_one_log(started, tmp_path):
    script = """
import anthropic, openai
asked = {"messages": [{"role": "user", "content": "Why?"}]}
print(openai.OpenAI(api_key="SECRET").chat.completions.create(model="gpt-5", **asked).choices[0].message.content)
list(anthropic.Anthropic(api_key="SECRET").messages.create(model="claude-opus-4-5", max_tokens=9, stream=True, **asked))
"""
    # The SDK tries again after a rate limit, which must not fail a gate.
    statuses, options = iter([429]), ("--log", "log", "--json", "--fail-on-findings", "--")
    with provider(lambda _: next(statuses, None)) as one, provider() as other, provider() as corporate:
        urls = {"OPENAI_BASE_URL": f"{one.url}/SECRET/v1", "ANTHROPIC_BASE_URL": other.url, "http_proxy": corporate.url}
        code, out, errors = ended(started(*options, sys.executable, "-c", script, **urls))
    assert (code, "Done." in errors, "Gate passed" in errors) == (0, True, True)
    paths = [[request.path for request in server.requests] for server in (one, other, corporate)]
    assert paths == [["/SECRET/v1/chat/completions"] * 2, ["/v1/messages"], []]
    assert ["Done." in json.dumps(line["response"]) for line in read_lines(tmp_path / "log")[1:]] == [True, True]
    assert "SECRET" not in (tmp_path / "log").read_text()
    assert json.loads(out) == report(tmp_path / "log")


@pytest.mark.parametrize(
    ("ending", "code", "said"),
    [
        ("for n in range(4): post(f'It is 2026-01-01 10:0{n}:00. ')", 1, "Gate failed: The prefix cache has 1 finding"),
        ("exit(7)", 7, "Gate failed: No model call was seen"),
        ("", 1, "Gate failed: No model call was seen"),
    ],
)
def test_a_gate_sets_the_exit_code_unless_the_command_fails_and_nothing_stays(started, tmp_path, ending, code, said):
    with provider() as server:
        command = sys.executable, "-c", POST + ending
        result = ended(
            started("--json", "--fail-on-findings", *command, OPENAI_BASE_URL=server.url, TMPDIR=str(tmp_path))
        )
    assert (result[0], said in result[2]) == (code, True), result
    assert json.loads(result[1])["requests"] == (4 if "post" in ending else 0)
    assert [path for path in tmp_path.rglob("*") if path.is_file() and ".cache" not in path.parts] == []


def test_a_command_that_is_not_found_or_is_killed_has_a_shells_exit_code(started, tmp_path):
    missing, killed = started("--log", "log", "no-such-command"), started("sh", "-c", "cat; kill -9 $$")
    assert ended(missing) == (127, "", "Error: Cannot run 'no-such-command': No such file or directory.\n")
    assert ended(killed, "typed")[:2] == (137, "typed")
    assert not (tmp_path / "log").exists()


def test_ctrl_c_reaches_the_command_once_and_sigterm_is_passed_on(started):
    script = "trap 'echo INT' INT; trap 'echo TERM; exit 5' TERM; echo ready; while :; do sleep 0.02; done"
    keys, terminal = pty.openpty()
    take_terminal = (
        "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY); os.execv(sys.argv[1], sys.argv[1:])"
    )
    process = started("sh", "-c", script, stdin=terminal, before=(sys.executable, "-c", take_terminal))
    assert process.stdout.readline() == "ready\n"
    os.write(keys, b"\x03")
    assert process.stdout.readline() == "INT\n"
    process.send_signal(signal.SIGTERM)
    code, out, errors = ended(process)
    os.close(keys), os.close(terminal)
    assert (code, out, "capture()" in errors) == (5, "TERM\n", True)


def test_by_default_calls_go_to_each_providers_own_address(tmp_path):
    urls, warnings = base_urls.destinations({"AWS_CONFIG_FILE": os.devnull}, tmp_path)
    assert (urls["OPENAI_BASE_URL"], urls["ANTHROPIC_BASE_URL"], warnings) == (
        "https://api.openai.com/v1",
        ANTHROPIC,
        [],
    )
    assert not urls.keys() & {"AZURE_OPENAI_ENDPOINT", "GOOGLE_VERTEX_BASE_URL", "OPENAI_API_BASE"}
    assert Route(0, ANTHROPIC).url("/messages") == Route(0, ANTHROPIC).url("/v1/messages") == f"{ANTHROPIC}/v1/messages"
    bedrock = Route(0, BEDROCK, "eu-west-1")
    assert bedrock.url("/m") == "https://bedrock-runtime.eu-west-1.amazonaws.com/m"
    assert bedrock.url("/v1/agents") == "https://bedrock.eu-west-1.amazonaws.com/anthropic/v1/agents"
    assert bedrock.url("/m", "us-gov-west-1") == "https://bedrock-runtime.us-gov-west-1.amazonaws.com/m"
    assert {bedrock.url("/m", "s3-us-west-2"), bedrock.url("/m", "a.invalid#"), Route(0, BEDROCK).url("/m")} == {None}


def test_a_default_never_outranks_an_address_that_is_set_elsewhere(tmp_path):
    (tmp_path / ".env").write_text("export ANTHROPIC_BASE_URL='https://gateway.invalid'\n# DEEPSEEK_API_BASE=x\n")
    (tmp_path / "aws").write_text("[profile mine]\nendpoint_url = https://aws.invalid\nregion = eu-west-1\n")
    given = {"OPENAI_API_BASE": "https://a.invalid", "AWS_CONFIG_FILE": str(tmp_path / "aws"), "AWS_PROFILE": "mine"}
    urls, warnings = base_urls.destinations(given, tmp_path / "below")
    assert not urls.keys() & {"OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME"}
    assert (len(warnings), "DEEPSEEK_API_BASE" in urls, base_urls.aws_region(given)) == (2, True, "eu-west-1")
    urls, _ = base_urls.destinations({**given, "AWS_ENDPOINT_URL": "http://b.invalid"}, tmp_path)
    assert urls["AWS_ENDPOINT_URL_BEDROCK_RUNTIME"] == "http://b.invalid"
    urls, warnings = base_urls.destinations({"AWS_BEARER_TOKEN_BEDROCK": "k", "AWS_CONFIG_FILE": os.devnull}, tmp_path)
    assert ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME" in urls, "capture()" in warnings[-1]) == (False, True)


@pytest.mark.parametrize(("hosts", "expected"), [("*", "*"), (".corp", ".corp,127.0.0.1")])
def test_only_the_host_changes_and_it_bypasses_a_corporate_proxy(monkeypatch, hosts, expected):
    monkeypatch.setattr(urllib.request, "getproxies", lambda: {"http": "http://proxy.invalid"})
    changed = base_urls.redirected({"NO_PROXY": hosts}, {"URL": "https://me:pw@a.invalid:8/v1?x"}, lambda _: 9)
    assert changed == {"NO_PROXY": expected, "no_proxy": expected, "URL": "http://me:pw@127.0.0.1:9/v1?x"}
