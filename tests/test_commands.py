"""What every command offers."""

import importlib.metadata
import re
import shlex
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import click
import pytest
from click.shell_completion import ShellComplete

from inspector.cli.main import main
from inspector.logs.samples import samples
from tests.harness import cli

ROOT = Path(__file__).parents[1]


def shown_commands():
    texts = [path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))]
    texts += [cli(*name, "--help").stdout.partition("Example")[2] for name in ([], *zip(main.commands))]
    return {found for text in texts for found in re.findall(r"(?m)(?:^ *|\| `)prefix-inspect\b([^#|>`\n]*)", text)}


@pytest.mark.parametrize("name", main.commands)
def test_each_help_has_an_example(name):
    assert f"prefix-inspect {name}" in cli(name, "--help").stdout.partition("Example")[2]


def test_the_help_begins_with_the_commands_and_groups_the_options():
    def headings(*name):
        return re.findall(r"^(\S[\w. -]*):$", cli(*name, "--help").stdout, re.MULTILINE)

    assert headings()[0] == "Commands"
    assert "..." not in cli("--help").stdout.partition("Commands:")[2]
    assert {"Log", "Cache", "vLLM", "llama.cpp", "Output", "Gates"} <= set(headings("analyze"))


def test_each_command_in_the_docs_and_the_help_parses():
    lines = [shlex.split(line) for line in shown_commands()]
    for name, *arguments in filter(None, lines):
        main.commands[name].make_context(name, arguments, click.Context(main))
    assert len(lines) > 30


def test_each_link_in_the_docs_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = (page.parent / file if file else page).read_text(encoding="utf-8")
            headings = {
                re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in re.findall(r"(?m)^#+ (.*)", target)
            }
            assert not anchor or anchor in headings, (page.name, file, anchor)


def test_the_version_is_the_packages():
    assert cli("--version").stdout.split()[-1] == importlib.metadata.version("prefix-inspect")


def test_the_installed_entry_point_runs_the_command(monkeypatch, capsys):
    [script] = entry_points(group="console_scripts", name="prefix-inspect")
    monkeypatch.setattr("sys.argv", ["prefix-inspect", "--help"])
    with pytest.raises(SystemExit, match="0"):
        script.load()()
    assert capsys.readouterr().out.startswith("Usage: prefix-inspect")


def test_a_shell_is_offered_commands_lessons_and_files():
    def offered(*words):
        return [
            (item.type, item.value)
            for item in ShellComplete(main, {}, "", "").get_completions([*words[:-1]], words[-1])
        ]

    assert offered("ana") == [("plain", "analyze")]
    assert offered("serve", "--device", "cu") + offered("serve", "--model", "m") == [("plain", "cuda"), ("dir", "m")]
    assert offered("demo", "ev") == [("plain", "eviction")]
    assert offered("analyze", "pro") == offered("serve", "--chat-template", "pro") == [("file", "pro")]
    assert "_PREFIX_INSPECT_COMPLETE" in cli("completion", "zsh").stdout


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("analyze sample : clock_f", "clock_first"),
        ("compare sample : week sample : we", "week"),
        ("attach tcp : //127.0.0.1 : 5557 --the", "--theme"),
        ("analyze sample : week --fail-under-r", "--fail-under-reported"),
        ("watch sam", " ".join(f"sample:{name}" for name in samples())),
        ("watch sample :", " ".join(samples())),
    ],
    ids=range(6),
)
def test_bash_completes_words_that_it_splits_at_colons(words, offered, tmp_path):
    script = f"""{cli("completion", "bash").stdout}
        COMP_WORDS=(prefix-inspect {words}); COMP_CWORD={len(words.split())}
        _prefix_inspect_completion {Path(sys.executable).with_name("prefix-inspect")}; echo "${{COMPREPLY[*]}}"
    """
    assert subprocess.check_output(["bash", "-c", script], text=True, cwd=tmp_path).strip() == offered


def test_the_worked_example_prints_what_its_page_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/walkthrough.md").read_text(encoding="utf-8")
    steps = re.findall(r"```sh\n([^`]*)```\n\n```text\n([^`]*)```", page)
    for commands, shown in steps:
        assert shown in [cli(*line.split()[1:]).stdout for line in commands.splitlines()][-1]
    assert len(steps) == 3
