"""The terminal report, the page, `explain`, redaction and the gates."""

from html.parser import HTMLParser

import pytest

from inspector.logs.samples import sample_path
from tests.harness import DATA, cli, read_lines, write_lines
from tests.traffic import Writer, chat, system, user

GOOD, BAD = sample_path("support_bot"), sample_path("clock_first")
HOSTILE = "</td><script>alert(1)</script>[red]\x1b[2J<img/src=x>"


@pytest.fixture
def hostile(tmp_path):
    w, rules = Writer(), "Zanzibar is the password. " + Writer(1).text(20)
    records = [
        chat(system(f"{HOSTILE}{at}\n{rules}"), user(w.question()), cache_salt=f"Zanzibar{HOSTILE}") for at in range(6)
    ]
    records += [{"prompt": w.text(9)}, {"prompt_token_ids": ["Zanzibar"]}]
    return write_lines(tmp_path / "log.jsonl", records)


def test_the_report_of_four_faults_leads_with_the_answer_and_stays_short():
    lines = cli("analyze", DATA / "cases" / "five_apps.jsonl.gz").stdout.splitlines()
    assert lines[0].startswith("Hit rate")
    assert lines[1].startswith("Misses are caused by: unstable order (23% of all tokens), content moved")
    assert len(lines) <= 125


def test_a_finding_shows_its_place_evidence_fix_and_gain():
    text = cli("analyze", BAD).stdout
    for words in (
        "messages[0].content",
        "«09:41:07»⏎",
        "«09:41:52»⏎",
        "Fix: Move",
        "0.0% → 7",
        "The model then sees",
    ):
        assert words in text


def test_a_healthy_log_at_zero_gets_the_reason_for_its_ceiling():
    text = cli("analyze", DATA / "cases" / "healthy_unrelated.jsonl.gz").stdout
    assert "Nothing to fix. 100% of the tokens are new text" in text


def test_explain_gives_the_cause_the_diff_and_the_blocks():
    text = cli("explain", BAD, 3).stdout
    for words in ("Its leading block missed", "A clock changes", "parts from #2 at token", "▒ computed", "░ partial"):
        assert words in text
    assert "Nothing to fix" in cli("explain", GOOD, 3).stdout
    assert "first of its kind" in cli("explain", GOOD, 0).stdout


@pytest.mark.parametrize("index", ["12", "x"])
def test_explain_names_the_range_of_indexes(index):
    result = cli("explain", GOOD, index)
    assert (result.exit_code, "from 0 to 11" in result.stderr) == (2, True)


def test_the_page_is_self_contained_and_prompt_text_stays_text(hostile, tmp_path):
    terminal = cli("analyze", hostile, "--html", tmp_path / "r.html").stdout + cli("explain", hostile, 2).stdout
    assert "\x1b" not in terminal
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed((tmp_path / "r.html").read_text(encoding="utf-8"))
    names = {tag for tag, _ in tags}
    assert not names & {"script", "img", "link", "iframe"}
    assert "mark" in names
    assert all(attributes.get("href", "#").startswith("#") for _, attributes in tags)
    assert "<script>alert(1)</script>" in "".join(texts)
    assert sum(attributes.get("id", "").startswith("r") for _, attributes in tags) == 7


def test_the_page_draws_the_capacity_curve(tmp_path):
    cli("analyze", DATA / "cases/small_cache.jsonl.gz", "--num-blocks", 150, "--html", tmp_path / "r.html")
    assert "<polyline" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_redact_leaves_all_prompt_text_out(hostile, tmp_path):
    def everything(*flags):
        files = ("--html", tmp_path / "r.html", "--per-request", tmp_path / "p.jsonl")
        runs = [cli("analyze", hostile, "--all", *files, *flags), cli("analyze", hostile, "--json", *flags)]
        runs.append(cli("explain", hostile, 2, *flags))
        return "".join([*(run.output for run in runs), *(path.read_text(encoding="utf-8") for path in files[1::2])])

    assert "Zanzibar" in everything()
    redacted = everything("--redact")
    assert "volatile_value" in redacted
    assert not any(word in redacted for word in ("Zanzibar", "alert", "harbour", "lantern", "im_start"))


def test_write_fixed_keeps_every_request_and_never_overwrites_the_input(tmp_path):
    log = write_lines(tmp_path / "log.jsonl", [{**record, "user": "u", "seed": 3} for record in read_lines(BAD)])
    before = log.read_bytes()
    (tmp_path / "link.jsonl").hardlink_to(log)
    for name in ("log.jsonl", "link.jsonl"):
        assert cli("analyze", log, "--write-fixed", tmp_path / name).exit_code == 2
    assert log.read_bytes() == before
    cli("analyze", log, "--write-fixed", tmp_path / "fixed.jsonl")
    first, original = read_lines(tmp_path / "fixed.jsonl")[0], read_lines(GOOD)[0]["messages"]
    assert first == chat(original[0], user(original[1]["content"] + "\nTime: 09:41:07"), user="u", seed=3)


@pytest.mark.parametrize(
    ("log", "rate", "code"), [(GOOD, "0.7", 0), (GOOD, "70%", 0), (GOOD, "80%", 1), (GOOD, "80", 2)]
)
def test_fail_under(log, rate, code):
    assert cli("analyze", log, "--fail-under", rate).exit_code == code


def test_a_baseline_gate_says_what_regressed(tmp_path):
    baseline = tmp_path / "baseline.json"
    baseline.write_text(cli("analyze", GOOD, "--json").stdout)
    assert cli("analyze", GOOD, "--baseline", baseline, "--tolerance", "0").exit_code == 0
    assert cli("analyze", BAD, "--baseline", baseline, "--tolerance", "90%").exit_code == 0
    result = cli("analyze", BAD, "--baseline", baseline)
    assert result.exit_code == 1
    for words in ("fell from 78", "prompt_changed rose", "New: volatile_value at messages[0].content"):
        assert words in result.stderr
    assert "is not a report" in cli("analyze", GOOD, "--baseline", GOOD).stderr


def test_a_baseline_from_the_first_release_still_gates():
    baseline = DATA / "report_v1.json"
    assert cli("analyze", GOOD, "--baseline", baseline, "--tolerance", "0").exit_code == 0
    result = cli("analyze", BAD, "--baseline", baseline)
    assert (result.exit_code, "New: volatile_value at messages[0].content" in result.stderr) == (1, True)


def test_a_gate_implies_strict(tmp_path):
    log = write_lines(tmp_path / "log.jsonl", [*read_lines(GOOD), "oops"])
    assert cli("analyze", log, "--fail-under", "0").exit_code == 2


def test_redact_numbers_a_group_that_only_begins_like_one_of_ours(tmp_path):
    log = write_lines(tmp_path / "log.jsonl", [{"prompt": "Hello", "session_id": "application for Zanzibar"}])
    assert "Zanzibar" not in cli("analyze", log, "--redact", "--group-by", "session").stdout
    assert "application 1" in cli("analyze", log, "--redact", "--group-by", "app").stdout
