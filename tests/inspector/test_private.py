"""What `--redact` hides of paths, who can read an output, and what a signal leaves behind."""

import json
import signal
import stat
import subprocess
import sys

import pytest

import inspector
from engine.errors import UserError
from inspector.logs.errors import without_paths
from tests.harness import cli, read_lines, write_lines
from tests.traffic import Writer, chat, system, user


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "alice smith" / "-home-alice-acme").mkdir(parents=True)
    rules = Writer(1).text(6)
    records = [chat(system(f"It is 10:0{at}:00. {rules}"), user("Why?"), model="/home/alice/acme") for at in range(6)]
    write_lines(folder / "5e55-0001.jsonl", [*records, "{broken"])
    (folder / "5e55-0002.jsonl.gz").write_bytes(b"\x1f\x8bbroken")
    (folder / "acme.md").write_text("Notes")
    (folder / "acme.jinja").write_text("{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}")
    return folder.relative_to(tmp_path)


def names_in(text):
    return [name for name in ("alice", "smith", "acme", "5e55", "pytest") if name in text]


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("analyze {} --all --group-by model --html page --per-request each --chat-template {}/acme.jinja", 0),
        ("analyze {} --json --group-by model --chat-template {}/acme.jinja", 0),
        ("analyze {} --strict", 2),
        ("analyze {} {}/5e55-0001.jsonl", 0),
        ("explain {} 3", 0),
        ("compare {} {}/5e55-0001.jsonl", 0),
        ("compare {} {} --json", 0),
        ("analyze {}/5e55-0002.jsonl.gz", 2),
        ("analyze {}/5e55-none.jsonl", 2),
        ("analyze {}/5e55*.csv", 2),
        ("analyze {} --chat-template {}/acme.md", 2),
        ("analyze {} --baseline {}/acme.md", 2),
        ("analyze {} --html {}/acme.md", 2),
        ("analyze {} --html {}/acme/page", 2),
    ],
)
def test_no_output_names_a_path(folder, tmp_path, line, code):
    result = cli(*(word.format(folder) for word in line.split()), "--redact")
    written = "".join(file.read_text() for file in tmp_path.iterdir() if file.is_file())
    assert (result.exit_code, names_in(result.output + written)) == (code, []), result.output


def test_files_are_numbered_in_the_order_they_are_read(folder, tmp_path):
    result = cli("analyze", folder.absolute(), "--redact", "--json", "--per-request", "each")
    assert [given["file"] for given in json.loads(result.stdout)["inputs"]] == ["file 1", "file 2"]
    assert {(line["file"], line["model"]) for line in read_lines(tmp_path / "each")} == {("file 1", "model 1")}
    with pytest.raises(UserError, match=r"^file 1:7: "):
        inspector.analyze(folder, redact=True)


def test_a_message_loses_its_paths_and_keeps_its_routes():
    message = "See /home/al/x.json, ~/y and 'my logs/a.jinja'. /v1/messages and/or /embeddings at http://host/a/b."
    assert without_paths(message, ["my logs"]) == (
        "See [path], [path] and '[path]'. /v1/messages and/or /embeddings at http://host/a/b."
    )


def test_a_page_that_quotes_prompts_is_private_also_where_it_replaces_a_public_one(folder, tmp_path):
    (page := tmp_path / "page").touch()
    page.chmod(0o644)
    modes = []
    for options in (["--redact"], []):
        cli("analyze", folder, "--html", page, *options)
        modes.append(stat.S_IMODE(page.stat().st_mode))
    assert modes == [0o644, 0o600]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_during_a_write_leaves_only_the_earlier_file(tmp_path, number):
    (out := tmp_path / "out").write_text("earlier")
    script = f"""
import signal
from inspector.cli import outputs
def lines():
    yield "A prompt" * 9999
    signal.raise_signal({number})
signal.signal({number}, signal.SIG_DFL)
outputs.write({str(out)!r}, lines(), private=True)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -number
    assert (list(tmp_path.iterdir()), out.read_text()) == ([out], "earlier")


def test_a_relative_path_of_a_model_is_redacted_too(tmp_path):
    log = write_lines(tmp_path / "log", [{"prompt": "Hi", "model": "home/alice/models/x"}])
    for options in (("--group-by", "model"), ("--tokenizer", "home/alice/tokenizer.json"), ("--model", "a/alice/b")):
        assert "alice" not in cli("analyze", log, "--redact", *options).output
