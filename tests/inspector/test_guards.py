"""What fails the gate on findings in the few calls of a unit test, and how it explains itself."""

import pytest

from engine.errors import UserError
from tests.harness import cli, report, write_lines
from tests.inspector.test_hosted import MARK, RULES, START, answered, claude, gpt, questions, text
from tests.traffic import Writer, assistant, system, user

ASKED = [Writer(10 + at).text(60) for at in range(4)]
TOOLS = Writer(3).tools(3)


def histories(edit=lambda history: history, asked=ASKED):
    """Four turns, with a stub that always gives the same reply."""
    whole = [message for question in asked for message in (user(question), assistant("Done."))]
    return [edit(whole[: 2 * at + 1]) for at in range(len(asked))]


def to_claude(history, **more):
    return claude([*history[:-1], user([text(history[-1]["content"], MARK)])], **more)


def to_gpt(history, model="gpt-5", rules=RULES, **more):
    return {"model": model, "messages": [system(rules), *history], **more}


def to_gemini(history, rules=RULES):
    contents = [
        {"role": one["role"].replace("assistant", "model"), "parts": [{"text": one["content"]}]} for one in history
    ]
    body = {"systemInstruction": {"parts": [{"text": rules}]}, "contents": contents}
    return {"url": "/v1beta/models/gemini-2.5-flash:generateContent", "request": body}


@pytest.fixture
def gate(tmp_path):
    def run(records, *allowed):
        """What it says if it fails."""
        log = write_lines(tmp_path / "log.jsonl", records)
        result = cli("analyze", log, "--json", "--fail-on-findings", *(f"--allow={name}" for name in allowed))
        assert result.exit_code in (0, 1), result.stderr
        return result.stderr.partition("Gate failed")[2]

    return run


def test_a_window_is_found_among_equal_replies_and_is_no_compaction(gate):
    said = gate(map(to_claude, histories(lambda history: history[-3:])), "compaction")
    assert "Old messages are dropped" in said
    assert "--allow 'history_rewritten'" in said


@pytest.mark.parametrize("send", [to_claude, to_gpt])
def test_a_short_reminder_before_the_newest_question_costs_that_question(send, gate):
    def reminded(history):
        return [*history[:-1], user(f"<reminder>Be brief.</reminder>\n{history[-1]['content']}")]

    assert "#0  «<reminder>Be brief.</reminder>⏎»" in gate(map(send, histories(reminded)))


def test_questions_that_are_cut_short_cost_only_where_writes_do(gate):
    turns = histories(
        lambda history: [
            *(
                {**one, "content": one["content"][:60] + "..."} if one["role"] == "user" else one
                for one in history[:-1]
            ),
            history[-1],
        ]
    )
    said = gate(map(to_claude, turns))
    assert ("unread_writes" in said, "question is cut short a turn later" in said) == (True, True)
    assert not gate(map(to_gpt, turns))


@pytest.mark.parametrize("written", [0, 1777], ids=["a stub's usage", "real usage"])
def test_parallel_calls_fail_only_by_real_usage(written, gate):
    calls = (answered(claude(asked), 1800 + at - written, 0, written) for at, asked in enumerate(questions(3)))
    said = gate({**call, "timestamp": START + at / 1000, "duration_ms": 50} for at, call in enumerate(calls))
    assert ("parallel_writes" in said) == bool(written) == bool(said)


def test_a_judge_and_a_model_with_no_cache_pass(gate, tmp_path):
    transcript = "\n".join(f"{one['role']}: {one['content']}" for one in histories()[-1])
    assert not gate([*map(to_gpt, histories()), gpt(transcript, "gpt-5", "Grade this transcript.")])
    assert [one["kind"] for one in report(tmp_path / "log.jsonl")["findings"]] == ["diverged"]
    for rules, findings in ((RULES, 1), (RULES[:900], 0)):
        assert not gate(gpt(asked, "gpt-4-turbo", rules) for asked in questions(4))
        assert len(report(tmp_path / "log.jsonl")["findings"]) == findings


def test_the_implicit_breakpoint_is_named_and_a_first_compaction_passes(gate):
    assert "implicit cache breakpoint" in gate(gpt(asked, "gpt-5.6") for asked in questions(3))
    compacted = [to_gpt(history, "gpt-5.6") for history in (*histories(), [user("So far: a refund. And now?")])]
    assert not gate(compacted)


def test_a_last_tool_that_is_added_costs_deepseek_all_before_it(gate):
    turns = enumerate(histories(asked=["Hi.", "Why?", "How?", "Bye."]))
    assert "tool_set_changed" in gate(to_gpt(one, "deepseek-chat", tools=TOOLS[: 2 + at // 2]) for at, one in turns)


def test_a_clock_under_a_breakpoint_is_named_and_quoted(gate):
    said = gate(claude(asked, rules=f"{RULES}\nNow: 10:0{at}:00") for at, asked in enumerate(questions(3)))
    assert ("A clock changes" in said, "«10:00:00»" in said, "«10:01:00»" in said) == (True, True, True)


@pytest.mark.parametrize(("send", "place"), [(to_gpt, "messages[0].content"), (to_gemini, "systemInstruction")])
def test_a_system_prompt_has_its_dialects_path_and_one_name(send, place, gate):
    calls = [send(history, rules=f"Now: 10:0{at}:00\n{RULES}") for at, history in enumerate(histories())]
    assert f"at {place})" in gate(calls)
    assert not gate(calls, "system")


def test_a_misspelt_kind_is_refused():
    result = cli("analyze", "sample:clock", "--fail-on-findings", "--allow", "volatile_values")
    assert (result.exit_code, "Did you mean 'volatile_value'?" in result.stderr) == (2, True)


def test_a_made_up_name_needs_no_download(monkeypatch, tmp_path):
    def offline(_):
        raise UserError("It is not downloaded.")

    def seen(url, bodies):
        return [{"proxy_log": 1, "url": url, "request": body, "duration_ms": 1} for body in bodies]

    monkeypatch.setattr("engine.text.store.load_tokenizer", offline)
    chats = [to_gpt(one, "made-up", f"Now: 10:0{at}:00\n{RULES}") for at, one in enumerate(histories())]
    marked = {"system": [{"text": RULES}, {"cachePoint": {}}], "messages": [user([{"text": "Hi."}])]}
    for records, cache, findings in (
        (seen("/v1/chat/completions", chats), "vllm", 1),
        (seen("/deployments/made-up/chat/completions", chats), "openai", 1),
        (seen("/model/arn%3Aaws%3Aprofile%2Fabc/converse", [marked]), "anthropic", 0),
    ):
        found = report(write_lines(tmp_path / "log.jsonl", records))
        assert (found["cache"], found["tokenizer"], len(found["findings"])) == (cache, "built-in", findings)
    assert "--cache openai" in cli("analyze", write_lines(tmp_path / "log.jsonl", chats)).stderr
