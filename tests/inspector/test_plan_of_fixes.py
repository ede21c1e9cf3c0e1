"""The findings as a plan: each saving is its own step's, and the fixed log bears it out."""

import pytest

from tests.harness import DATA, cli, read_lines, report, write_lines
from tests.inspector.test_hosted import MARK, RULES, claude, every, gpt, questions, text
from tests.traffic import Writer, assistant, system, user

FOUR = DATA / "sdk-agent" / "four_faults.jsonl.gz"
THREE = DATA / "cases" / "three_faults_one_app.jsonl.gz"


def computed(summary):
    return summary["prompt_tokens"] - summary["cached_tokens"]


def turns(count, seed=3):
    writer, history = Writer(seed), []
    for _ in range(count):
        asked = writer.text(12)
        yield [*history, user([text(asked, MARK)])]
        history += [user(asked), assistant(writer.text(6))]


@pytest.mark.parametrize(("log", "steps"), [(FOUR, (2, 4)), (THREE, (1, 2, 3))])
def test_making_the_first_steps_saves_what_they_promise(log, steps, tmp_path):
    for made in steps:
        summary = report(log, "--write-fixed", tmp_path / "fixed.jsonl", "--steps", made)
        fixed, findings = report(tmp_path / "fixed.jsonl"), summary["findings"]
        saved = sum(finding["saved_tokens"] for finding in findings[:made])
        assert computed(fixed) == pytest.approx(computed(summary) - saved, rel=0.01)
        assert [one["title"] for one in fixed["findings"]] == [one["title"] for one in findings[made:]]
    assert saved == summary["saved_tokens_after_all_fixes"]
    if cost := summary.get("cost"):
        assert sum(finding["saved_cost"] for finding in findings) == pytest.approx(cost["saved_by_all_fixes"])
        assert fixed["cost"]["total"] == pytest.approx(cost["total"] - cost["saved_by_all_fixes"], rel=0.01)
    assert all(finding["since_index"] <= min(finding["examples"]) for finding in findings)


def test_a_hidden_fault_is_in_the_plan_and_one_that_a_fix_ends_is_not(tmp_path):
    summary = report(FOUR, "--html", tmp_path / "page.html")
    assert [one["where"] for one in summary["findings"]] == ["system", "messages[2].content", "tool_choice", "tools"]
    choice, words = summary["findings"][2]["edits"]
    assert (choice["path"], choice["after"], "Now call a tool." in words["after"]) == ("tool_choice", None, True)
    page = (tmp_path / "page.html").read_text()
    assert (
        page.index("$0.92 → $0.19") < page.index("caching costs 25% more") < page.index("−$0.49") < page.index("Hit r")
    )


def test_a_redacted_step_has_its_paths_and_no_text():
    edits = report(THREE, "--redact")["findings"][0]["edits"]
    assert edits[0] == {"path": "messages[0].content", "before": "…", "after": "…"}


def test_a_switch_of_model_is_named_and_priced():
    [finding] = report(DATA / "sdk-agent" / "model_switch.jsonl.gz")["findings"]
    assert (finding["where"], finding["examples"], finding["edits"][0]["path"]) == ("model", [7, 17, 27], "model")
    assert finding["saved_cost"] == pytest.approx(0.0536, abs=0.0005)


def test_one_transcript_sent_to_two_models_is_no_switch(tmp_path):
    bodies = [claude(asked, model=model) for asked in turns(6) for model in ("claude-sonnet-4-6", "claude-sonnet-4-5")]
    assert report(write_lines(tmp_path / "log.jsonl", bodies))["findings"] == []


def test_the_last_turn_is_marked_as_every_other_though_nothing_reads_it(tmp_path):
    bodies = []
    for seed in range(4):
        history = [user(Writer(seed).text(12))]
        for _ in range(seed + 1):
            bodies.append(claude(list(history), ()))
            history += [assistant("Yes."), user(Writer(len(bodies)).text(13))]
    report(write_lines(tmp_path / "log.jsonl", bodies), "--write-fixed", tmp_path / "fixed.jsonl")
    assert all("cache_control" in line["messages"][-1]["content"][-1] for line in read_lines(tmp_path / "fixed.jsonl"))


def test_one_costly_break_among_many_hits_is_a_finding(tmp_path):
    def tools(note):
        return [{"name": "run", "description": f"Runs a command. {note}\n{RULES[:900]}", "input_schema": {}}]

    bodies = [
        claude(asked, tools=tools("Plan only." if at < 20 else "May write.")) for at, asked in enumerate(turns(30))
    ]
    summary = report(write_lines(tmp_path / "log.jsonl", bodies))
    [finding] = summary["findings"]
    assert (finding["where"], finding["examples"]) == ("tools[0].description", [20])
    assert finding["lost_tokens"] < 0.05 * summary["prompt_tokens"]


def test_one_clock_in_eight_system_prompts_is_one_finding(tmp_path):
    bodies = [
        {"messages": [system(f"Time: 10:{at:02}:{app:02}\n{Writer(app).text(20)}"), user(asked)]}
        for at, asked in enumerate(questions(5))
        for app in range(8)
    ]
    [finding] = report(write_lines(tmp_path / "log.jsonl", bodies))["findings"]
    assert (finding["requests"], finding["application"]) == (32, None)


def test_a_clocks_fix_wins_the_system_prompt_back_though_the_history_slides(tmp_path):
    writer, history, bodies = Writer(), [], []
    opening = writer.text(60)
    for turn in range(12):
        history.append(user(writer.text(3)))
        bodies.append({"messages": [system(f"Time: 10:{turn:02}:07\n{opening}"), *history[-3:]]})
        history.append(assistant(writer.text(3)))
    clock = report(write_lines(tmp_path / "log.jsonl", bodies))["findings"][0]
    steady = [{"messages": [system(opening), *body["messages"][1:]]} for body in bodies]
    without = report(write_lines(tmp_path / "steady.jsonl", steady))
    assert clock["kind"] == "volatile_value"
    assert clock["hit_rate_after_fix"] == pytest.approx(without["hit_rate"], abs=0.03)


def test_a_month_is_given_only_for_a_day_or_more(tmp_path):
    bodies = [claude(asked) for asked in questions(4)]
    for seconds, months in ((28_000, None), (86_400, 10)):
        cost = report(write_lines(tmp_path / "log.jsonl", every(seconds, bodies)))["cost"]
        assert cost["per_month"] == (months and pytest.approx(months * cost["total"]))


def test_a_comparison_page_sets_the_result_beside_the_promise(tmp_path):
    cli("analyze", FOUR, "--write-fixed", tmp_path / "fixed.jsonl")
    assert cli("compare", FOUR, tmp_path / "fixed.jsonl", "--html", tmp_path / "page.html").exit_code == 0
    page = (tmp_path / "page.html").read_text()
    assert ("$23.05 → $4." in page, "promised by its plan" in page, "4 findings are gone" in page) == (True,) * 3


def test_no_request_gets_the_tool_or_the_schema_that_another_asked_for(tmp_path):
    tools = [{"name": "refund", "input_schema": {}}]
    forced = [claude(asked, tools=tools, tool_choice={"type": "tool", "name": "refund"}) for asked in turns(9)]
    forced[3::3] = [{**body, "tool_choice": {"type": "auto"}} for body in forced[3::3]]
    schemas = [
        gpt(asked, response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": {"title": asked}}})
        for asked in questions(6)
    ]
    for bodies, key, left, words in (
        (forced, "tool_choice", {"type": "auto"}, "Now call the tool refund."),
        (schemas, "response_format", None, "Answer with JSON of this schema"),
    ):
        report(write_lines(tmp_path / "log.jsonl", bodies), "--write-fixed", tmp_path / "fixed.jsonl")
        fixed = read_lines(tmp_path / "fixed.jsonl")
        assert [line.get(key) for line in fixed] == [left] * len(bodies)
        assert words in str(fixed[4]["messages"][-1])


def test_a_system_prompt_with_a_mark_leaves_the_instructions_of_a_response(tmp_path):
    options = {"model": "gpt-5.6", "instructions": RULES, "prompt_cache_options": {"mode": "explicit"}}
    log = write_lines(tmp_path / "log.jsonl", [{**options, "input": asked} for asked in questions(5)])
    promised = report(log, "--write-fixed", tmp_path / "fixed.jsonl")["hit_rate_after_all_fixes"]
    assert not any("instructions" in line for line in read_lines(tmp_path / "fixed.jsonl"))
    assert report(tmp_path / "fixed.jsonl")["hit_rate"] == promised > 0.7


def test_it_is_no_fault_to_have_no_marks_where_none_would_be_read(tmp_path):
    summary = report(write_lines(tmp_path / "log.jsonl", every(7200, [claude(asked, ()) for asked in questions(5)])))
    assert (summary["findings"], "marks did not pay" in summary["verdict"]) == ([], True)


def test_a_fix_keeps_the_end_of_a_generation_prompt(tmp_path):
    end = "<|im_end|>\n<|im_start|>assistant\n"
    prompts = [{"prompt": f"Time: 10:0{at}:00\n{RULES}\n{asked}{end}"} for at, asked in enumerate(questions(4))]
    report(write_lines(tmp_path / "log.jsonl", prompts), "--write-fixed", tmp_path / "fixed.jsonl")
    assert [line["prompt"][-len(end) - 8 :] for line in read_lines(tmp_path / "fixed.jsonl")] == [
        f"10:0{at}:00{end}" for at in range(4)
    ]
