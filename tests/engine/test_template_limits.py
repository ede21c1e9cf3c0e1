"""Templates that would never end, or would fill the memory."""

import io
import json
import zlib
from concurrent.futures import ThreadPoolExecutor

import msgpack
import msgspec
import pytest
from msgspec.structs import replace

from engine.errors import TemplateLimitError
from engine.text import sandbox
from engine.text.chat import Chat
from engine.text.template import ChatTemplate
from engine.text.tokenizer import TokenizerSpec
from tests.harness import DATA, cli, write_lines
from tests.traffic import chat, user

ENDLESS = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
ECHO = "{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture(autouse=True)
def short_limit(monkeypatch):
    monkeypatch.setattr(sandbox, "MOST_SECONDS", 0.05)


def render(source, text="Hello"):
    return ChatTemplate("Mine", source, {}).render(Chat((user(text),)))


@pytest.mark.parametrize(
    "source",
    [
        ENDLESS,
        "{% for i in range(9) %}" * 15 + "{% endfor %}" * 15,
        "{% set s = 'x' * 999999 %}{% for i in range(99999) if s|upper == '' %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for i in [1, 2] recursive %}{% if loop.depth < 60 %}{{ loop([1, 2]) }}{% endif %}{% endfor %}",
        "{% set n = namespace(s='x') %}{% for i in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set s = 'x' %}" + "{% set s = s + s %}" * 60,
        "{% set s = 'x' * 999999 %}{% for i in range(99999) %}{{ s }}{% endfor %}",
        "{% set out %}{% for i in range(99999) %}{{ 'x' * 999999 }}{% endfor %}{% endset %}",
        "{{ 'x' * 10**10 }}",
        "{{ (10**10 * [0])|length }}",
        "{{ [['x'] * 99999] * 99999 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'x'|center(10**10) }}",
        "{{ 'x'.ljust(10**10) }}",
        "{{ '%9999999999d' % 1 }}",
        "{{ '{:>{}}'.format(1, 10**10) }}",
        "{{ ('x' * 999999).replace('x', 'y' * 999999) }}",
        "{{ range(99999)|join('y' * 999999) }}",
    ],
)
def test_a_template_is_stopped_on_any_thread(source):
    with ThreadPoolExecutor(1) as threads, pytest.raises(TemplateLimitError, match=r"^Mine was stopped at its limit"):
        threads.submit(render, source).result()


def test_a_long_prompt_and_ordinary_operations_meet_no_limit(monkeypatch):
    monkeypatch.setattr(sandbox, "MOST_SECONDS", 60)
    assert len(render("{{ messages[0].content|replace('a', 'b') }}", "a" * 9_000_000)) == 9_000_000
    source = "{{ '-' * 3 }}{{ '%d%%' % 1700000000 }}{{ '{}'.format(2**3 % 5) }}{{ ','.join('ab'|map('upper')) }}"
    assert render(source) == "---1700000000%3A,B"


def test_vllms_trial_has_the_limits_too():
    with pytest.raises(TemplateLimitError):
        _ = ChatTemplate("Mine", ENDLESS, {}).passes_vllms_trial


@pytest.mark.parametrize(("condition", "jobs"), [("true", 1), ("'late' in messages[0].content", 2)])
def test_the_run_ends_with_one_error_that_names_the_template(tmp_path, condition, jobs):
    (template := tmp_path / "slow.jinja").write_text(f"{{% if {condition} %}}{ENDLESS}{{% endif %}}{ECHO}")
    log = write_lines(tmp_path / "log", [chat(user(f"late {at}")) for at in range(600)])
    result = cli("analyze", log, "--chat-template", template, "--jobs", jobs)
    assert (result.exit_code, result.stderr.count(f"{template} was stopped at its limit of")) == (2, 1)


def test_a_template_in_a_proxys_log_is_named_as_the_servers(tmp_path):
    server = {"cache": "llama.cpp", "template_text": ENDLESS + ECHO}
    record = {"proxy_log": 1, "url": "/v1/chat/completions", "request": chat(user("Why?")), "server": server}
    result = cli("analyze", write_lines(tmp_path / "log", [json.dumps(record)]))
    assert (result.exit_code, "The server's chat template was stopped" in result.stderr) == (2, True)


def test_a_template_in_a_recording_ends_its_replay(tmp_path):
    records = list(msgpack.Unpacker(io.BytesIO((DATA / "recording_v1.rec").read_bytes())))
    [saved] = [record for record in records if record.get("type") == "tokenizer"]
    spec = msgspec.msgpack.decode(zlib.decompress(saved["spec"]), type=TokenizerSpec)
    saved["spec"] = zlib.compress(msgspec.msgpack.encode(replace(spec, chat_templates={"default": ENDLESS + ECHO})))
    (tmp_path / "rec").write_bytes(b"".join(map(msgpack.packb, records)))
    result = cli("replay", tmp_path / "rec", "--json")
    assert (result.exit_code, result.stderr.count("was stopped at its limit")) == (2, 1)
