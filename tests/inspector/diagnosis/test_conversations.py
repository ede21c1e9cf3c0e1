"""Faults between the turns of a conversation: each gets one finding, its own title, and a fix that holds."""

import json
import re

import pytest

from inspector.diagnosis.changes import changes
from inspector.logs.reader import read_logs
from tests.harness import read_lines, report, write_lines
from tests.inspector.diagnosis.talks import APIS, RULES, TEMPLATE, TOOLS, last_question, openai, steps
from tests.traffic import Writer, assistant, chat, system, user

FAULTS = {}
GUIDE, DOCUMENT = Writer(5).text(12, "\n"), Writer(6).text(60, "\n")


def fault(title, *, fixes=True, replies=False, **shape):
    """The function changes one request's messages in place, and may return its tools."""
    return lambda edit: FAULTS.setdefault(edit.__name__, (edit, title, fixes, replies, shape))


def earlier(messages, role):
    return [message for message in messages[: last_question(messages)] if message["role"] == role]


@fault("A checklist in the system prompt")
def a_plan(messages, talk, step):
    tasks = (f"{at + 1}. {Writer(9 * talk + at).words(4)} ({'done' if at < step else 'pending'})" for at in range(9))
    messages[0]["content"] += "\n\n## Tasks\n" + "\n".join(tasks)


@fault("A checklist in the system prompt")
def a_plan_as_records(messages, talk, step):
    states = ["done"] * step + ["in_progress"] + ["pending"] * (9 - step)
    tasks = (f"- task: {Writer(10 * talk + at).words(4)}\n  status: {state}" for at, state in enumerate(states))
    messages[0]["content"] += "\n\nplan:\n" + "\n".join(tasks)


@fault("Lines are added to the system prompt")
def notices(messages, talk, step):
    messages[0]["content"] += "".join(f"\nNotice: {Writer(9 * talk + at).sentence()}" for at in range(step // 2))


@fault("A file that is pasted into an earlier message")
def a_pinned_file(messages, talk, step):
    lines = "\n".join(f"key_{at}: {100 * talk + at + (at < step)}" for at in range(30))
    messages.insert(1, user(f"config.yaml\n```yaml\n{lines}\n```"))


@fault("JSON state in the system prompt")
def json_state(messages, talk, step):
    state = {"tick": step + 10 * talk, "limits": {f"limit_{at}": at for at in range(20)}}
    messages[0]["content"] = f"{json.dumps(state, indent=1)}\n{RULES}"


@fault("A section of the system prompt comes and goes")
def a_guide(messages, talk, step):
    messages[0]["content"] = (
        f"You help.\n\n# Skill {talk}\n{Writer(talk).text(6, chr(10))}\n\n" * (step % 4 > 1) + RULES
    )


@fault("Part of the system prompt is replaced")
def recalled_notes(messages, talk, step):
    messages[0]["content"] += f"\n\n<memory>\n{Writer(50 + 9 * talk + step).text(3, chr(10))}\n</memory>"


@fault("A clock changes in the system prompt")
def a_clock(messages, talk, step):
    messages[0]["content"] = f"Es ist {10 + talk}:{10 + step} Uhr.\n{RULES}"


@fault("A link changes in a tool's definition", talks=8, questions=1, calls=1)
def a_link_in_a_schema(messages, talk, step):
    first = json.loads(json.dumps(TOOLS[0]))
    first["function"]["parameters"]["properties"] = {"url": {"default": f"https://example.test/{talk}"}}
    return [first, *TOOLS[1:]]


@fault("Some requests are sent without the tools")
def a_last_step_without_tools(messages, talk, step):
    return [] if step == 8 else TOOLS


@fault("under another system prompt")
def a_sub_agent(messages, talk, step):
    if step == 8:
        messages[0]["content"] = f"Role: reviewer. {Writer(7).text(5)}"
        return TOOLS[:1]
    return TOOLS


@fault("without its system prompt")
def a_summary_with_no_system_prompt(messages, talk, step):
    del messages[: step == 8]


@fault("as a transcript", fixes=False)
def a_summary_of_a_transcript(messages, talk, step):
    if step == 8:
        messages[:] = [system(GUIDE), user("\n".join(f"[{m['role']}] {m['content']}" for m in messages[1:]))]


@fault("A message moves within the conversation", questions=8, calls=0)
def a_note_at_a_depth(messages, talk, step):
    messages.insert(max(len(messages) - 3, 1), user(f"STYLE: {Writer(8).text(2)}"))


@fault("The same text moves to each new question", questions=6, calls=0)
def a_document_on_the_latest_question(messages, talk, step):
    messages[-1]["content"] += f"\n\nSources:\n{Writer(talk).text(40)}"


@fault("A message is inserted above earlier ones")
def an_attachment_on_top(messages, talk, step):
    for at in range(step // 3):
        messages[1:1] = [user(f"Attached: {Writer(9 * talk + at).text(5)}"), assistant("Got it.")]


@fault("A reminder or context on the latest question is removed")
def a_reminder(messages, talk, step):
    messages[last_question(messages)]["content"] += f"\nRemember: {Writer(8).text(2)}"


@fault("A time stamp is added")
def a_late_stamp(messages, talk, step):
    for at, message in enumerate(earlier(messages, "user")):
        message["content"] += f" (sent 1{talk}:2{at})"


@fault("Text is masked after it was first sent")
def masked_addresses(messages, talk, step):
    for message in (message for message in messages if message["role"] == "user"):
        address = f"kim{talk}@example.test" if message is messages[last_question(messages)] else "<EMAIL>"
        message["content"] = f"I am {address}. {message['content']}"


@fault("Tool-call ids are rewritten")
def call_ids(messages, talk, step):
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["id"] += f"-{step}"
        if message["role"] == "tool":
            message["tool_call_id"] += f"-{step}"


@fault("Reasoning is stripped from earlier turns")
def stripped_reasoning(messages, talk, step):
    for message in earlier(messages, "assistant"):
        del message["reasoning"]


@fault("reasoning is not sent back", replies=True)
def reasoning_that_never_returns(messages, talk, step):
    for message in messages:
        message.pop("reasoning", None)


@fault("A tool result comes back with its JSON reordered")
def stored_results(messages, talk, step):
    for message in earlier(messages, "tool"):
        message["content"] = json.dumps(json.loads(message["content"]), sort_keys=True)


@fault("Tool results come back in another order", calls=1, parallel=3)
def parallel_results(messages, talk, step):
    if messages[-1]["role"] == "tool":
        messages[-3:] = messages[-3:][::-1]


@fault("call arguments come back in another order", replies=True)
def sorted_arguments(messages, talk, step):
    for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        function["arguments"] = json.dumps(json.loads(function["arguments"]), sort_keys=True)


@fault("A reply comes back with other whitespace", replies=True, questions=6, calls=0)
def reflowed_replies(messages, talk, step):
    for message in earlier(messages, "assistant"):
        message["content"] = message["content"].replace(". ", ".\n")


@fault("Old tool results are cut short", questions=1, calls=12)
def pruned_results(messages, talk, step):
    for message in [message for message in messages if message["role"] == "tool"][:-3]:
        message["content"] = "[cleared]"


@fault("Old messages are dropped", questions=14, calls=0)
def a_sliding_window(messages, talk, step):
    del messages[1:-7]


def analyse(records, tmp_path, *options, template=TEMPLATE):
    (tmp_path / "chat.jinja").write_text(template)
    log = write_lines(tmp_path / "log.jsonl", records) if isinstance(records, list) else records
    return report(log, "--chat-template", tmp_path / "chat.jinja", *options)


def log_of(name, api=openai, *, replies=False):
    edit, _, _, needs_replies, shape = FAULTS[name]
    records = []
    for talk, step, messages, reply in steps(Writer(), **shape):
        tools = edit(messages, talk, step)
        records.append(api(messages, TOOLS if tools is None else tools, reply if replies or needs_replies else None))
    return records


def fixed_log(name, tmp_path):
    analyse(log_of(name), tmp_path, "--write-fixed", tmp_path / "fixed.jsonl")
    return [record["messages"] for record in read_lines(tmp_path / "fixed.jsonl")]


# Each fault is tried in two APIs, and once with its replies logged.
@pytest.mark.parametrize(
    ("name", "api", "replies"),
    [(name, list(APIS)[(at + replies) % 3], replies) for at, name in enumerate(FAULTS) for replies in (False, True)],
)
def test_a_fault_gets_one_finding_and_a_fix_that_leaves_none(name, api, replies, tmp_path):
    _, title, fixes, _, _ = FAULTS[name]
    summary = analyse(log_of(name, APIS[api], replies=replies), tmp_path, "--write-fixed", tmp_path / "fixed.jsonl")
    assert [title in finding["title"] or finding["title"] for finding in summary["findings"]] == [True]
    [finding] = summary["findings"]
    assert len(set(finding["evidence"])) == 2
    if not fixes:
        assert finding["saved_tokens"] is None
        return
    again = analyse(tmp_path / "fixed.jsonl", tmp_path)
    assert (again["findings"], again["hit_rate"]) == ([], finding["hit_rate_after_fix"])
    assert finding["saved_tokens"] > 0.5 * finding["lost_tokens"]
    assert again["inputs"][0]["formats"] == summary["inputs"][0]["formats"]
    for messages in (request.prompt.messages for request in read_logs([str(tmp_path / "fixed.jsonl")]).requests):
        calls = [call["id"] for message in messages for call in message.get("tool_calls", ())]
        assert sorted(calls) == sorted(m["tool_call_id"] for m in messages if m["role"] == "tool")


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("replies", [False, True])
def test_conversations_that_only_grow_have_nothing_to_fix(api, replies, tmp_path):
    records = [APIS[api](messages, TOOLS, reply if replies else None) for _, _, messages, reply in steps(Writer())]
    assert analyse(records, tmp_path)["verdict"].startswith("Nothing to fix.")


def test_a_kept_plan_is_followed_by_only_the_lines_that_changed(tmp_path):
    messages = fixed_log("a_plan", tmp_path)[6]
    assert "(done)" not in messages[0]["content"] + messages[1]["content"]
    assert re.search(r"\nUpdate to Tasks:\n2\. [a-z ]+ \(done\)\Z", messages[-1]["content"])


def test_a_changed_field_is_appended_with_the_record_that_it_belongs_to(tmp_path):
    changed = f"- task: {Writer(1).words(4)}\n  status: done\n- task: {Writer(2).words(4)}\n  status: in_progress"
    assert fixed_log("a_plan_as_records", tmp_path)[6][-1]["content"].endswith(f"Update to plan:\n{changed}")


@pytest.mark.parametrize(("sentences", "place"), [(3, 0), (5, 0), (5, 2), (5, 5), (20, 0)])
def test_a_clock_in_a_paragraph_is_appended_without_the_rest_of_it(sentences, place, tmp_path):
    rules, records = [Writer(100 + at).sentence() for at in range(sentences)], []
    for talk, step, messages, _ in steps(Writer()):
        messages[0]["content"] = " ".join([*rules[:place], f"Now: {10 + talk}:{10 + step}:07.", *rules[place:]])
        records.append(openai(messages, TOOLS, None))
    [finding] = analyse(records, tmp_path, "--write-fixed", tmp_path / "fixed.jsonl")["findings"]
    assert finding["title"].startswith("A clock changes")
    for fixed in (tmp_path / "fixed.jsonl").read_text().splitlines():
        assert [fixed.count(rule) for rule in rules] == [1] * sentences


def test_a_change_in_a_long_entry_of_a_list_is_appended_with_the_entrys_start():
    old, new = (f"- Ticket 12 is about a printer. {Writer().text(2)} Status: {state}" for state in ("open", "closed"))
    assert list(changes(old, new).additions()) == [("", "- Ticket 12 is about a printer. Status: closed")]


def test_json_state_is_split_into_two_valid_values(tmp_path):
    messages = fixed_log("json_state", tmp_path)[7]
    stays, _ = json.JSONDecoder().raw_decode(messages[0]["content"])
    assert list(stays) == ["limits"]
    appended = [json.loads(m["content"].rpartition("\n")[2]) for m in messages if m["role"] in ("user", "tool")]
    assert appended == [{"tick": 10}, {"tick": 11}, {"tick": 12}]


def test_an_attachment_goes_to_the_message_that_brought_it(tmp_path):
    messages = fixed_log("an_attachment_on_top", tmp_path)[9]
    assert ["Attached" in message["content"] for message in messages] == [*[False] * (len(messages) - 1), True]


def test_a_late_stamp_is_on_its_own_message_from_the_start(tmp_path):
    assert fixed_log("a_late_stamp", tmp_path)[0][-1]["content"].endswith("(sent 10:20)")


def test_no_fix_sends_masked_text_again(tmp_path):
    assert not any("kim" in json.dumps(messages[:2]) for messages in fixed_log("masked_addresses", tmp_path))


def test_pinned_tools_come_with_a_line_that_says_which_may_be_called(tmp_path):
    records = log_of("a_last_step_without_tools")
    without = next(record for record in records if not record.get("tools"))
    more = [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "One more thing."}]
    records.append({**without, "tools": records[0]["tools"], "messages": without["messages"] + more})
    analyse(records, tmp_path, "--write-fixed", tmp_path / "fixed.jsonl")
    last_lines = [r["messages"][-1]["content"].rpartition("\n")[2] for r in read_lines(tmp_path / "fixed.jsonl")]
    assert [line == "Call no tool." for line in last_lines] == [not record.get("tools") for record in records]
    assert last_lines.index("You may call every tool again.") == len(records) - 1


def test_an_edit_to_an_earlier_message_is_appended_as_that_and_an_age_is_not(tmp_path):
    def last_message(first):
        talks = steps(Writer(), questions=6, calls=0)
        records = [chat(m[0], user(f"{first(step)}\n{m[1]['content']}"), *m[2:]) for _, step, m, _ in talks]
        analyse(records, tmp_path, "--write-fixed", tmp_path / "fixed.jsonl")
        return read_lines(tmp_path / "fixed.jsonl")[-1]["messages"][-1]["content"]

    assert last_message(lambda step: f"I have {step} apples.").endswith("an earlier message:\nI have 5 apples.")
    assert "ago" not in last_message(lambda step: f"({step + 1} min ago)")


@pytest.mark.parametrize(
    "record",
    [
        lambda listed, asked: chat(system(RULES), user(f"Events:\n{listed}\n\n{asked}")),
        lambda listed, asked: chat(system(f"{RULES}\n\nEvents:\n{listed}"), user(asked)),
        lambda listed, asked: {"prompt": f"{RULES}\n\nEvents:\n{listed}\n\n{asked}"},
    ],
    ids=["question", "system", "raw"],
)
@pytest.mark.parametrize("label", ["- ", "[10:{time}] ", "{number}. "])
def test_a_list_that_grows_at_its_top_is_turned_round(record, label, tmp_path):
    w, events, records = Writer(), [], []
    for time in range(10, 40):
        events.insert(0, (time, w.text(2)))
        lines = (label.format(time=time, number=at + 1) + text for at, (time, text) in enumerate(events))
        records.append(record("\n".join(lines), w.question()))
    [finding] = analyse(records, tmp_path, "--write-fixed", tmp_path / "fixed.jsonl")["findings"]
    assert (finding["title"], finding["hit_rate_after_fix"] > 0.85) == ("A list grows at its top", True)
    assert analyse(tmp_path / "fixed.jsonl", tmp_path)["findings"] == []


def test_a_fix_says_when_text_leaves_the_system_prompt(tmp_path):
    sees = [analyse(log_of(name), tmp_path)["findings"][0]["model_sees"] for name in ("a_clock", "a_reminder")]
    assert ["system prompt in a later message" in text for text in sees] == [True, False]


def test_a_line_of_code_leaves_a_reference_in_its_block(tmp_path):
    w = Writer()
    texts = (f"Run this:\n```sh\nset -e\nexport RUN={at}7\nmake\n```\n{DOCUMENT}" for at in range(12))
    analyse([chat(system(text), user(w.question())) for text in texts], tmp_path, "--write-fixed", tmp_path / "f.jsonl")
    top, asked = (message["content"] for message in read_lines(tmp_path / "f.jsonl")[3]["messages"])
    assert ("export RUN={value_1}\nmake" in top, asked.endswith("{value_1} = 37")) == (True, True)


def test_sorting_says_when_it_makes_requests_equal(tmp_path):
    w, answers = Writer(), [Writer(at).text(8) for at in range(4)]
    records = [chat(system("Rank these."), user("\n\n".join(w.shuffled(answers)))) for _ in range(12)]
    [finding] = analyse(records, tmp_path)["findings"]
    assert f"{len(set(map(str, records))) - 1} requests would only repeat another" in finding["detail"]


def test_a_window_is_let_grow_but_not_for_ever(tmp_path):
    lengths = [len(messages) for messages in fixed_log("a_sliding_window", tmp_path)[::3]]
    assert 8 < max(lengths) < 24
    assert 8 in lengths[5:]


def test_a_fix_says_whether_the_model_sees_a_change(tmp_path):
    sees = [analyse(log_of(name), tmp_path)["findings"][0]["model_sees"] for name in ("call_ids", "a_plan")]
    assert sees[0] is None
    assert "as it was first sent" in sees[1]


def test_an_edit_that_the_template_does_not_print_is_not_blamed(tmp_path):
    records = log_of("a_reminder")
    for step, record in enumerate(records):
        FAULTS["call_ids"][0](record["messages"], 0, step)
    without_ids = TEMPLATE.replace("{{ m.tool_call_id }}", "").replace("{{ c.id }}", "")
    [finding] = analyse(records, tmp_path, template=without_ids)["findings"]
    assert finding["title"].startswith("A reminder")


def test_stripping_reasoning_is_not_blamed_where_the_template_would_drop_it_too(tmp_path):
    this_turn = "m.reasoning and (keep_thoughts or 'user' not in messages[loop.index0 :] | map(attribute='role'))"
    template = TEMPLATE.replace("if m.reasoning", f"if {this_turn}")
    [finding] = analyse(log_of("stripped_reasoning"), tmp_path, template=template)["findings"]
    assert (finding["kind"], finding["where"]) == ("template", "chat template")
    kept = [openai(messages, TOOLS, None) for _, _, messages, _ in steps(Writer())]
    [finding] = analyse(kept, tmp_path, template=template)["findings"]
    assert '{"keep_thoughts": true}' in finding["advice"]
    assert finding["saved_tokens"] > 0.8 * finding["lost_tokens"]


def test_an_effort_that_the_template_prints_first_is_named(tmp_path):
    efforts = ("low", "high", "high", "medium")
    records = [chat(*m, reasoning_effort=efforts[step % 4]) for _, step, m, _ in steps(Writer())]
    [finding] = analyse(records, tmp_path, template="Effort {{ reasoning_effort }}" + TEMPLATE)["findings"]
    assert (finding["kind"], finding["where"]) == ("template", "reasoning_effort")
    assert analyse(records, tmp_path)["findings"] == []


def test_conversations_that_begin_with_different_efforts_are_all_given_one(tmp_path):
    efforts = ("low", "high", "medium")
    talks = steps(Writer(), questions=4, calls=0)
    records = [chat(*m, reasoning_effort=efforts[(talk + step) % 3]) for talk, step, m, _ in talks]
    template = "Effort {{ reasoning_effort }}" + TEMPLATE
    analyse(records, tmp_path, "--write-fixed", tmp_path / "fixed.jsonl", template=template)
    assert analyse(tmp_path / "fixed.jsonl", tmp_path, template=template)["findings"] == []


def test_a_reply_is_cached_with_the_opener_that_the_template_puts_before_it(tmp_path):
    template = TEMPLATE.replace("{{ m.content }}", "{{ '<final>' * (m.role == 'assistant') }}{{ m.content }}")
    w = Writer()
    asked, reply = [user(w.question())], assistant(w.text(20))
    records = [openai(asked, [], reply), chat(*asked, reply, user("Go on."))]
    summary = analyse(records, tmp_path, "--per-request", tmp_path / "each.jsonl", template=template)
    second = read_lines(tmp_path / "each.jsonl")[1]
    assert (summary["findings"], second["prompt_tokens"] - second["cached_tokens"] < 32) == ([], True)


def test_a_reply_that_was_spelled_in_other_tokens_is_named(tmp_path, tokenizer):
    w, records = Writer(), []
    for _ in range(6):
        asked, reply = f"{w.question()}\n", w.text(20)
        spelled = [*(tokenizer.encode(part, add_special_tokens=False) for part in (*reply[:3], reply[3:])), [2]]
        records += [{"prompt": asked, "output_token_ids": sum(spelled, [])}, {"prompt": f"{asked}{reply}\nMore?"}]  # noqa: RUF017
    [finding] = analyse(records, tmp_path)["findings"]
    assert finding["title"] == "A reply tokenizes otherwise than it was generated"


def compacted(second_form):
    records = []
    for talk, step, messages, _ in steps(Writer(), questions=14, calls=0):
        summary = Writer(talk).text(6)
        if step >= 9:
            messages[1 : -7 - 2 * (step - 9)] = [user(f"So far: {summary}"), assistant("OK.")]
        if step > 9 and second_form:
            messages[:3] = [system(f"{RULES}\n<recap>{summary}</recap>")]
        records.append(chat(*messages))
    return records


def test_one_compaction_is_a_cost_and_no_fault(tmp_path):
    summary = analyse(compacted(second_form=False), tmp_path)
    assert (summary["findings"], summary["compactions"]["requests"]) == ([], 3)
    assert re.match(r"Nothing to fix\..* 3 compactions .* a cost and not a fault", summary["verdict"])


def test_a_summary_that_changes_its_form_is_a_fault(tmp_path):
    [finding] = analyse(compacted(second_form=True), tmp_path)["findings"]
    assert (finding["requests"], "in another form" in finding["title"]) == (3, True)


@pytest.mark.parametrize("beside", ["shuffled", "retrieved", "summary"])
def test_a_sliding_window_is_called_a_summary_only_if_the_system_prompt_gains_one(beside, tmp_path):
    w, records, members = Writer(), [], [(name, Writer(ord(name)).sentence()) for name in "abcdef"]
    for _, _, (_, *turns), _ in steps(w, questions=9, calls=0):
        texts = {"shuffled": json.dumps(dict(w.shuffled(members))), "retrieved": f"Passages:\n{w.text(3)}"}
        text = texts.get(beside, f"Summary:\n{w.text(3)}")
        records.append(chat(system(f"{text}\n\n{RULES}"), *turns[-5:]))
    titles = [finding["title"] for finding in analyse(records, tmp_path)["findings"]]
    assert titles and any("summary" in title for title in titles) == (beside == "summary")


def with_header(tmp_path, kept):
    """With the usage of a server that keeps the header, or of one that drops it."""
    bodies = []
    for at, (_, _, messages, _) in enumerate(steps(Writer(), calls=0)):
        blocks = [f"x-anthropic-billing-header: cc_version=2.1; cch={at * 7919:05x};", RULES]
        bodies.append({"system": [{"type": "text", "text": text} for text in blocks], "messages": messages[1:]})
    served = [{**body, "system": "".join(block["text"] for block in body["system"][not kept :])} for body in bodies]
    analyse(served, tmp_path, "--per-request", tmp_path / "each.jsonl")
    counts = [(line["prompt_tokens"], line["cached_tokens"]) for line in read_lines(tmp_path / "each.jsonl")]
    usages = [{"input_tokens": total - cached, "cache_read_input_tokens": cached} for total, cached in counts]
    return [{"request": body, "response": {"usage": usage}} for body, usage in zip(bodies, usages, strict=True)]


@pytest.mark.parametrize("kept", [True, False])
def test_a_billing_header_is_counted_only_where_the_usage_shows_that_it_was_kept(kept, tmp_path):
    summary = analyse(with_header(tmp_path, kept), tmp_path)
    assert summary["reported"]["differing_requests"] == 0
    assert ["billing header" in finding["title"] for finding in summary["findings"]] == [True] * kept


def test_a_kept_billing_header_is_seen_with_another_tokenizer_too(tmp_path):
    records = with_header(tmp_path, kept=True)
    for record in records:
        record["response"]["usage"]["input_tokens"] += 50
    assert analyse(records, tmp_path)["hit_rate"] < 0.1


@pytest.mark.parametrize(
    "prompt", [lambda w, at, text: f"{at}:30\n{text}\n{w.question()}", lambda w, at, text: f"{w.question()}\n\n{text}"]
)
def test_one_fault_before_unrelated_raw_prompts_is_one_finding(prompt, tmp_path):
    w = Writer()
    summary = analyse([{"prompt": prompt(w, at, Writer(at % 4 + 1).text(30))} for at in range(24)], tmp_path)
    [finding] = summary["findings"]
    assert (finding["requests"], finding["hit_rate_after_fix"] > 0.7) == (20, True)


def test_a_fault_that_another_hides_is_found_in_the_fixed_log(tmp_path):
    w, rights = Writer(), ["read", "write", "delete", "share", "audit", "export"]
    texts = (f"Now: {at}:00\n{RULES}\nRights: {', '.join(w.shuffled(rights))}.\n{DOCUMENT}" for at in range(24))
    summary = analyse(
        [chat(system(text), user(w.question())) for text in texts], tmp_path, "--write-fixed", tmp_path / "f.jsonl"
    )
    assert summary["hit_rate_after_all_fixes"] > 0.85
    assert analyse(tmp_path / "f.jsonl", tmp_path)["findings"] == []


def test_a_fix_that_cannot_be_replayed_does_not_hide_its_finding(tmp_path):
    # Kept whole, these conversations outgrow the pool.
    [finding] = [
        f
        for f in analyse(log_of("a_sliding_window"), tmp_path, "--num-blocks", 75)["findings"]
        if f["kind"] != "eviction"
    ]
    assert (finding["saved_tokens"], "could not replay" in finding["detail"]) == (None, True)


def test_a_job_that_pushes_chats_out_is_named(tmp_path):
    w, records = Writer(), []
    for _, _, messages, _ in steps(w, talks=1, questions=6, calls=0):
        records += [chat(*messages), chat(system("Give this text a title."), user(w.text(95)))]
    [finding] = analyse(records, tmp_path, "--num-blocks", 100)["findings"]
    assert finding["advice"].startswith("Send the requests like #1 to another server")
