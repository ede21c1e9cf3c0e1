"""A write that fails costs nothing else, and no closed stream brings a traceback."""

import shlex
import subprocess
import sys

import pytest

from tests.harness import cli

COMMAND = f"{shlex.quote(sys.executable)} -m inspector"


def shell(line, folder):
    return subprocess.run(["bash", "-c", line], cwd=folder, capture_output=True, text=True)


def test_a_full_disk_costs_neither_the_earlier_files_nor_the_report(tmp_path):
    names = {"--html": "page", "--per-request": "lines", "--write-fixed": "fixed"}
    for name in names.values():
        (tmp_path / name).write_text("earlier")
    options = " ".join(f"{option} {name}" for option, name in names.items())
    result = shell(f"ulimit -f 1; {COMMAND} analyze sample:clock_first {options}", tmp_path)
    assert (result.returncode, "Hit rate" in result.stdout, result.stderr.count("Cannot write")) == (2, True, 3)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(names.values(), "earlier")


def test_a_fixed_log_is_private_and_other_files_keep_their_mode_and_links(tmp_path):
    for name in ("fixed", "page"):
        (tmp_path / name).touch()
        (tmp_path / name).chmod(0o664)
    (tmp_path / "link").symlink_to("page")
    cli("analyze", "sample:clock_first", "--write-fixed", tmp_path / "fixed", "--per-request", tmp_path / "link")
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("fixed", "page")] == [0o600, 0o664]
    assert "cached_tokens" in (tmp_path / "page").read_text()


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("analyze log.jsonl <&- >&-", 0),
        ("analyze - <&-", 2),
        ("analyze log.jsonl --json 2>/dev/full", 0),
        ("analyze log.jsonl --json 2>&-", 0),
        ("analyze missing.jsonl 2>/dev/full", 2),
        ("--help >/dev/full", 2),
    ],
)
def test_a_closed_or_full_stream_changes_no_exit_code(line, code, tmp_path):
    # The bad line makes it warn.
    (tmp_path / "log.jsonl").write_text('{"prompt_token_ids": [1, 2]}\n{bad\n')
    result = shell(f"{COMMAND} {line}", tmp_path)
    assert (result.returncode, "Traceback" in result.stderr) == (code, False)
