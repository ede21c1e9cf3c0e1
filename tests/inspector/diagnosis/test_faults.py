"""Other forms of each fault than the planted cases show, and healthy logs that look like them."""

import json
import re
import uuid
from itertools import chain
from unicodedata import normalize

import pytest

from inspector.diagnosis.causes.value_names import name_of
from tests.harness import DATA, read_lines, report, write_lines
from tests.traffic import Writer, assistant, chat, system, user

TEMPLATE = ("--chat-template", DATA / "cases" / "tools.jinja")
N = range(24)
RULES, DOCUMENT = Writer(1).text(25, "\n"), Writer(2).text(30)
PASSAGES = [Writer(10 + at).text(5) for at in range(6)]
TOOLS = Writer(3).tools(5)
NAMES = [
    f"{a} {b}" for a in ("Ada", "Björn", "Chidi", "Dana", "Émile", "Fumiko") for b in ("Lind", "Okoro", "Sato", "Weiss")
]
DAYS = ("lundi", "mardi", "mercredi", "jeudi", "vendredi", "samedi")
THAI = "คุณ เป็น ผู้ช่วย ตอบ คำถาม ลูกค้า ด้วย ความ สุภาพ และ ห้าม เปิดเผย ข้อมูล สินค้า ราคา".split()  # noqa: SIM905
CHINESE = "客户 订单 退款 礼貌 回答 问题 必须 不要 保密 商品 价格 物流".split()  # noqa: SIM905
FAULTS, HEALTHY = {}, {}


def fault(kind, where, fixed=None):
    """`fixed` is the least rate that the fix must reach; None where there is no mechanical one."""
    return lambda make: FAULTS.setdefault(make.__name__, (make, kind, where, fixed))


def healthy(make):
    return HEALTHY.setdefault(make.__name__, make)


@fault("volatile_value", "messages[0].content", 0.8)
def a_name_inside_a_long_line(w):
    return [chat(system(f"You are talking to {NAMES[at]}. {DOCUMENT}"), user(w.question())) for at in N]


@fault("volatile_value", "messages[0].content", 0.8)
def a_date_in_french_words(w):
    dates = [f"{day} {number} mars" for number in ("deux", "neuf", "seize", "trente") for day in DAYS]
    return [chat(system(f"Nous sommes le {date}.\n{RULES}"), user(w.question())) for date in dates]


@fault("volatile_value", "messages[0].content", 0.8)
def a_date_in_chinese(w):
    return [chat(system(f"今天是2026年3月{at + 1}日。{DOCUMENT}"), user(w.question())) for at in N]


@fault("volatile_value", "messages[0].content", 0.8)
def two_values_in_the_middle(w):
    lines = RULES.split("\n")
    texts = ("\n".join([*lines[:4], f"Queue: {at}", *lines[4:15], f"Mood: {w.words(2)}", *lines[15:]]) for at in N)
    return [chat(system(text), user(w.question())) for text in texts]


@fault("volatile_value", "messages[0].content", 0.75)
def a_system_message_of_its_own(w):
    return [
        chat(system(f"trace {uuid.UUID(int=w.rng.getrandbits(128))}"), system(RULES), user(w.question())) for _ in N
    ]


@fault("volatile_value", "messages[0].content", 0.8)
def a_value_at_the_front_of_a_user_message(w):
    return [chat(user(f"Request {1000 + 37 * at}\n{RULES}\n{w.question()}")) for at in N]


@fault("volatile_value", "prompt", 0.8)
def a_clock_in_a_raw_prompt(w):
    return [{"prompt": f"[{at:02}:15:00] {DOCUMENT}\nQ: {w.question()}\nA:"} for at in N]


@fault("volatile_value", "system", 0.8)
def a_clock_in_an_anthropic_system(w):
    return [{"system": f"Now: {at}:05\n{RULES}", "messages": [user(w.question())], "max_tokens": 5} for at in N]


@fault("volatile_value", "messages[0].content", 0.65)
def a_task_list_at_the_end_of_the_system_prompt(w):
    tasks = lambda: "\n".join(f"- [ ] {w.words(4)}" for _ in range(w.rng.randint(0, 2)))  # noqa: E731
    return [chat(system(f"{PASSAGES[0]}\n{tasks()}".strip()), *history) for history in w.conversations(3, 10)]


@fault("volatile_value", "tools[0].function.description", 0.8)
def a_date_in_a_tools_description(w):
    def dated(at):
        return [
            {"type": "function", "function": {**TOOLS[0]["function"], "description": f"Search. Today is day {at}."}}
        ]

    return [chat(system("Help."), user(w.question()), tools=dated(at) + TOOLS[1:]) for at in N]


@fault("volatile_value", "prompt_token_ids")
def a_counter_in_token_ids(w):
    stable = [w.rng.randrange(30_000) for _ in range(400)]
    return [{"prompt_token_ids": [1, 2, 100 + at, *stable, *w.rng.sample(range(30_000), 20)]} for at in N]


@fault("unstable_order", "messages[0].content", 0.8)
def memories_as_bullets(w):
    memories = [f"- {Writer(at).words(6)}" for at in range(8)]
    return [chat(system("Memories:\n" + "\n".join(w.shuffled(memories)) + "\n" + RULES), user(w.question())) for _ in N]


@fault("unstable_order", "messages[1].content", 0.8)
def numbered_passages(w):
    def context():
        return "\n".join(f"[{at}] {passage}" for at, passage in enumerate(w.shuffled(PASSAGES), 1))

    return [chat(system("Cite."), user(f"{context()}\n\n{w.question()}")) for _ in N]


@fault("unstable_order", "messages[1].content", 0.75)
def passages_of_several_lines(w):
    passages = [f"## Guide {name}\n{Writer(at).text(4, chr(10))}" for at, name in enumerate("ABCDEF")]
    return [chat(system("Cite."), user("\n".join([*w.shuffled(passages), w.question()]))) for _ in N]


@fault("unstable_order", "messages[1].content", 0.8)
def passages_as_messages(w):
    return [chat(system("Cite."), *map(user, w.shuffled(PASSAGES)), user(w.question())) for _ in N]


@fault("unstable_order", "messages[0].content", 0.8)
def a_set_printed_in_one_line(w):
    rights = ["read", "write", "delete", "share", "audit", "export"]
    return [chat(system(f"Rights: {', '.join(w.shuffled(rights))}.\n{RULES}"), user(w.question())) for _ in N]


@fault("unstable_order", "messages[0].content", 0.8)
def json_keys_in_a_system_prompt(w):
    settings = [("locale", "en"), ("plan", "pro"), ("region", "eu"), ("units", "metric"), ("beta", True)]
    return [chat(system(f"Settings: {json.dumps(dict(w.shuffled(settings)))}\n{RULES}"), user(w.question())) for _ in N]


@fault("unstable_order", "tools", 0.8)
def a_required_list_from_a_set(w):
    def tools():
        copied = json.loads(json.dumps(TOOLS))
        w.rng.shuffle(copied[0]["function"]["parameters"]["required"])
        return copied

    return [chat(system("Help."), user(w.question()), tools=tools()) for _ in N]


@fault("content_moved", "prompt", 0.8)
def a_question_before_its_document_in_a_raw_prompt(w):
    return [{"prompt": f"Question: {w.question()}\nContext: {DOCUMENT}"} for _ in N]


@fault("content_moved", "messages[1].content", 0.8)
def a_question_in_a_message_before_its_document(w):
    return [chat(system("Answer."), user(w.question()), user(DOCUMENT)) for _ in N]


@fault("content_moved", "messages[1].content", 0.7)
def questions_before_one_of_three_documents(w):
    return [chat(system("Answer."), user(f"{w.question()}\n\n{Writer(50 + at % 3).text(30)}")) for at in N]


@fault("content_moved", "prompt", 0.55)
def a_rubric_after_texts_that_recur_in_another_field(w):
    texts = [w.text(2) for _ in N]
    return [{"prompt": f"Question: {texts[at]}\nAnswer A: {texts[at - 1]}\n\n{RULES}\nVerdict:"} for at in N]


@fault("content_moved", "messages[0].content", 0.6)
def retrieved_text_before_the_rules(w):
    return [chat(system(f"{w.text(8)}\n{RULES}"), user(w.question())) for _ in N]


@fault("history_rewritten", "messages[0].content", 0.6)
def a_sliding_window_with_no_system_prompt(w):
    return [chat(*history[-7:]) for history in w.conversations(3, 10)]


@fault("history_rewritten", "messages[1].content", 0.7)
def a_summary_in_place_of_old_turns(w):
    def compact(history):
        return history if len(history) < 7 else [user(f"Summary: {w.text(2)}"), *history[-6:]]

    return [chat(system(PASSAGES[0]), *compact(history)) for history in w.conversations(3, 10)]


@fault("history_rewritten", "prompt")
def a_sliding_window_in_a_raw_prompt(w):
    def text(history):
        return PASSAGES[0] + "".join(f"\n{m['role']}: {m['content']}" for m in history[-7:]) + "\nassistant:"

    return [{"prompt": text(history)} for history in w.conversations(3, 10)]


@fault("history_rewritten", "messages[1].content", 0.75)
def an_age_on_every_earlier_message(w):
    def aged(history):
        return [
            user(f"[{len(history) - at} min ago] {m['content']}") if m["role"] == "user" else m
            for at, m in enumerate(history)
        ]

    return [chat(system(PASSAGES[0]), *aged(history)) for history in w.conversations(3, 8)]


@fault("tool_set_changed", "tools", 0.9)
def a_mode_that_swaps_one_tool(w):
    modes = Writer(4).tools(17)[5:]
    histories = enumerate(w.conversations(2, 12))
    return [chat(system(PASSAGES[0]), *history, tools=[modes[at // 2], *TOOLS]) for at, history in histories]


@fault("whitespace", "messages[0].content", 0.8)
def padding_in_a_system_prompt(w):
    return [chat(system("Rules:" + " " * at + "\n" + RULES), user(w.question())) for at in N]


@fault("whitespace", "messages[2].content", 0.7)
def a_reply_sent_back_reflowed(w):
    records = []
    for _ in range(12):
        asked, reply = [system("Help."), user(w.question())], w.text(20)
        records.append(
            {
                "request": chat(*asked),
                "response": {"choices": [{"message": assistant(reply.replace(". ", ".  \n", 1))}]},
            }
        )
        records.append(chat(*asked, assistant(reply), user(w.question())))
    return records


@fault("volatile_value", "messages[0].content", 0.85)
def a_clock_before_very_short_lines(w):
    lines = "\n".join(f"- k{at}={at * 7}" for at in range(200))
    return [chat(system(f"Now {at}:10\n{lines}"), user(w.question())) for at in N]


@fault("volatile_value", "messages[0].content", 0.5)
def a_clock_in_a_system_prompt_of_one_sentence(w):
    return [chat(system(f"It is {at}:10 and you {Writer(5).words(38)}"), user(w.words(3))) for at in N]


@fault("volatile_value", "prompt", 0.5)
def a_clock_in_a_raw_prompt_of_one_sentence(w):
    return [{"prompt": f"At {at}:10 {Writer(5).words(40)}\n{w.words(3)}"} for at in N]


@fault("volatile_value", "messages[0].content", 0.85)
def a_clock_in_a_sentence_of_any_length(w):
    return [chat(system(f"It is {at}:10 and you {Writer(5).words(400)}"), user(w.question())) for at in N]


@fault("volatile_value", "messages[0].content", 0.85)
def a_clock_in_thai_without_a_space(w):
    text = "".join(Writer(6).rng.choices(THAI, k=150))
    return [chat(system(f"ขณะนี้เวลา{at}:10น{text}"), user(w.question())) for at in N]


@fault("volatile_value", "messages[0].content", 0.8)
def a_name_in_one_line_of_chinese(w):
    rng = Writer(7).rng
    text = "".join("".join(rng.choices(CHINESE, k=6)) + "。" for _ in range(12))
    return [chat(system(f"用户是{CHINESE[at % 12]}{CHINESE[at // 12]}。{text}"), user(w.question())) for at in N]


@fault("volatile_value", "messages[0].content", 0.84)
def a_clock_in_minified_json(w):
    values = ({"now": f"{at}:10", "rules": RULES.replace(".", "").split("\n")} for at in N)
    return [chat(system(json.dumps(value, separators=(",", ":"))), user(w.question())) for value in values]


@fault("volatile_value", "messages[1].content", 0.7)
def a_score_over_each_document(w):
    def context():
        return "".join(f"Score {w.rng.random():.3f}\n{passage}\n" for passage in PASSAGES[:4])

    return [chat(system("Cite."), user(context() + w.question())) for _ in N]


@fault("volatile_value", "messages[0].content", 0.75)
def a_profile_under_a_heading(w):
    profile = "## Profile\nName: {}\nLikes: {}\n\n## Rules\n" + RULES
    return [chat(system(profile.format(NAMES[at], w.words(3))), user(w.question())) for at in N]


@fault("volatile_value", "messages[0].content", 0.8)
def a_clock_before_a_prefilled_reply(w):
    return [
        chat(system(f"{at}:10\n{RULES}"), user(w.question()), assistant("{"), continue_final_message=True) for at in N
    ]


@fault("unstable_order", "messages[1].content", 0.8)
def example_turns(w):
    turns = [(user(Writer(at).question()), assistant(PASSAGES[at])) for at in range(6)]
    return [chat(system("Imitate."), *chain(*w.shuffled(turns)), user(w.question())) for _ in N]


@fault("unstable_order", "messages[1].content", 0.4)
def answers_swapped_for_a_judge(w):
    frame = "[Answer one]\n{}\n[Answer two]\n{}\nWhich is better?"
    pairs = [(w.text(4, "\n"), w.text(6, "\n")) for _ in range(12)]
    return [chat(system("Judge."), user(frame.format(*pair[::way]))) for pair in pairs for way in (1, -1)]


@fault("unstable_order", "messages[1].content", 0.8)
def lettered_choices(w):
    def choices():
        return "\n".join(f"{letter}. {text}" for letter, text in zip("ABCD", w.shuffled(PASSAGES[:4]), strict=True))

    return [chat(system("Choose."), user(f"{choices()}\n{w.question()}")) for _ in N]


@fault("whitespace", "messages[0].content", 0.8)
def accents_composed_or_not(w):
    def text(at):
        return " ".join(normalize("NFD" if at >> bit & 1 else "NFC", "café") for bit in range(5))

    return [chat(system(f"{text(at)}\n{RULES}"), user(w.question())) for at in N]


@healthy
def records_with_the_same_keys(w):
    def invoice():
        items = [
            {"id": w.rng.randrange(10**6), "currency": "EUR", "tax_code": "standard", "unit": "piece", "paid": False}
            for _ in range(6)
        ]
        return json.dumps({"customer": w.words(2), "items": items}, indent=2)

    return [chat(system(PASSAGES[0]), user(invoice())) for _ in N]


@fault("content_moved", "messages[1].content")
def a_cursor_that_moves_through_a_file(w):
    lines = Writer(8).text(80, "\n").split("\n")
    places = w.rng.sample(range(80), 24)
    return [
        chat(system("Complete."), user("\n".join([*lines[:at], "<cursor>" + lines[at], *lines[at + 1 :]])))
        for at in places
    ]


@fault("content_moved", "messages[1].content")
def a_file_that_is_edited_line_by_line(w):
    lines, records = Writer(8).text(80, "\n").split("\n"), []
    for _ in N:
        lines[w.rng.randrange(80)] = w.sentence()
        records.append(chat(system("Review."), user("\n".join(lines))))
    return records


@healthy
def emails_with_one_footer(w):
    return [chat(system(PASSAGES[0]), user(f"{w.text(9)}\n\n{PASSAGES[1]}")) for _ in N]


@healthy
def log_lines_that_begin_alike(w):
    head = "INFO com.example.gateway.http.RequestDispatcher - upstream=payments.internal:8443 handled"
    lines = lambda: (f"{w.rng.randrange(10**9)} {head} {w.words(2)}" for _ in range(12))  # noqa: E731
    return [chat(system(PASSAGES[0]), user("\n".join(lines()))) for _ in N]


@healthy
def example_turns_drawn_from_a_large_pool(w):
    pool = [(user(Writer(at).question()), assistant(Writer(at + 500).text(3))) for at in range(100)]
    return [chat(system(RULES), *chain(*w.rng.sample(pool, 3)), user(w.question())) for _ in range(60)]


@healthy
def a_clock_at_the_very_end(w):
    return [chat(system(RULES), user(f"{w.question()}\nTime: {at}:00")) for at in N]


@healthy
def a_clock_in_each_turn_that_stays_there(w):
    return [chat(system(RULES), *history) for history in w.conversations(4, 6)]


@healthy
def unrelated_documents_with_a_short_closing_line(w):
    return [chat(system(PASSAGES[0]), user(f"{w.text(20)}\nSummarise the text above.")) for _ in N]


@healthy
def applications_with_their_own_prompts_and_tools(w):
    return [chat(system(Writer(at % 4).text(15)), user(w.question()), tools=Writer(at % 4).tools(2)) for at in N]


@healthy
def passages_drawn_from_a_large_corpus(w):
    corpus = [Writer(100 + at).text(5) for at in range(150)]
    return [chat(system(RULES), user("\n\n".join([*w.rng.sample(corpus, 4), w.question()]))) for _ in range(60)]


@healthy
def regenerated_replies(w):
    histories = list(w.conversations(3, 5))
    return [
        chat(system(RULES), *h[:-2], *([assistant(w.text(5))] if again and h[1:] else h[-2:-1]), h[-1])
        for h in histories
        for again in (0, 1)
    ]


@healthy
def exact_repeats(w):
    return [chat(system(RULES), user(PASSAGES[at % 3])) for at in N]


def analyse(records, tmp_path, *options):
    return report(write_lines(tmp_path / "log.jsonl", records), *(options or TEMPLATE))


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_named_and_fixed(name, tmp_path):
    make, kind, where, fixed = FAULTS[name]
    summary = analyse(make(Writer()), tmp_path, *TEMPLATE, "--write-fixed", tmp_path / "fixed.jsonl")
    assert [(finding["kind"], finding["where"]) for finding in summary["findings"]] == [(kind, where)]
    [finding] = summary["findings"]
    assert len(set(finding["evidence"])) == 2
    if fixed is None:
        assert finding["hit_rate_after_fix"] is None
        return
    assert finding["hit_rate_after_fix"] >= fixed
    again = report(tmp_path / "fixed.jsonl", *TEMPLATE)
    assert (again["hit_rate"], again["findings"]) == (summary["hit_rate_after_all_fixes"], [])
    computed = [run["prompt_tokens"] - run["cached_tokens"] for run in (summary, again)]
    assert finding["saved_tokens"] == computed[0] - computed[1] > 0
    # A fix loses no text.
    assert again["prompt_tokens"] > 0.98 * summary["prompt_tokens"]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_log_has_nothing_to_fix(name, tmp_path):
    summary = analyse(HEALTHY[name](Writer()), tmp_path)
    assert summary["findings"] == []
    if name.endswith(("from_a_large_pool", "from_a_large_corpus")):
        # They repeat some text by chance, and the verdict says where.
        assert re.match(r"We found no fault with a fix, but .* at messages\[\d\]", summary["verdict"])
    else:
        assert summary["verdict"].startswith("Nothing to fix.")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a_clock_in_a_raw_prompt", r"(?s)\[\{value_1\}\] Every .*\?\n\{value_1\} = 03:15:00\nA:"),
        ("a_clock_in_minified_json", r'(?s)\{"rules":\[.*\]\}\|.*\?\n\{"now": "3:10"\}'),
        ("a_score_over_each_document", r"(?s)Cite.\|Score \{value_1\}\n.*Score \{value_4\}\n.*\{value_4\} = 0.\d+"),
        ("a_profile_under_a_heading", r"(?s)## Rules\n.*\?\n## Profile\nName: Ada Weiss\nLikes: [a-z ]+"),
        ("a_clock_before_a_prefilled_reply", r"(?s).*\?\n3:10\|\{"),
        ("a_name_in_one_line_of_chinese", r"(?s)礼貌.*\?\n用户是礼貌客户。"),
        ("lettered_choices", r"Choose.\|A\. .*\nB\. .*\nC\. .*\nD\. .*\n.*\?"),
        ("answers_swapped_for_a_judge", r"Judge.\|\[Answer one\]\n(.*\n){4}\[Answer two\]\n(.*\n){6}Which is better\?"),
    ],
)
def test_a_fixed_prompt_still_reads_as_it_was_meant(name, expected, tmp_path):
    analyse(FAULTS[name][0](Writer()), tmp_path, *TEMPLATE, "--write-fixed", tmp_path / "fixed.jsonl")
    record = read_lines(tmp_path / "fixed.jsonl")[3]
    text = record.get("prompt") or "|".join(message["content"] for message in record["messages"])
    assert re.fullmatch(expected, text)


def test_a_fix_that_needs_another_comes_after_it(tmp_path):
    w = Writer()
    records = [chat(system(f"{at}:00\n{RULES}"), user(f"{w.question()}\n\n{DOCUMENT}")) for at in N]
    findings = {finding["kind"]: finding for finding in analyse(records, tmp_path)["findings"]}
    assert list(findings) == ["volatile_value", "content_moved"]
    moved = findings["content_moved"]
    assert moved["hit_rate_after_fix"] < 0.1 < 0.8 < moved["hit_rate_after_step"]


def test_a_template_with_a_clock_of_its_own_is_blamed(tmp_path):
    template = tmp_path / "dated.jinja"
    template.write_text("{{ strftime_now('%H:%M') }}{% for m in messages %}\n{{ m.content }}{% endfor %}")
    w = Writer()
    records = [chat(system(RULES), user(w.question()), timestamp=f"2026-03-01T{at:02}:00:00Z") for at in N]
    assert [f["kind"] for f in analyse(records, tmp_path, "--chat-template", template)["findings"]] == ["template"]


def test_one_fault_does_not_hide_another(tmp_path):
    w = Writer()
    summary = analyse(
        [chat(system(f"Time: {at}:00\n{RULES}"), user(w.question()), tools=w.shuffled(TOOLS)) for at in N], tmp_path
    )
    rates = {finding["kind"]: finding["hit_rate_after_fix"] for finding in summary["findings"]}
    assert rates.keys() == {"volatile_value", "unstable_order"}
    assert max(rates.values()) < 0.7 < 0.85 < summary["hit_rate_after_all_fixes"]


def test_a_value_that_differs_only_between_tenants_is_not_blamed(tmp_path):
    w = Writer()
    records = [chat(system(f"Tenant {at % 6}\n{RULES}"), user(w.question()), cache_salt=str(at % 6)) for at in N]
    summary = analyse(records, tmp_path)
    assert (summary["findings"], summary["uncached_tokens"]["prompt_changed"]) == ([], 0)


def test_one_sort_of_value_at_one_place_of_two_applications_is_one_finding(tmp_path):
    w = Writer()
    records = [chat(system(f"Visit {at}\n{text}"), user(w.question())) for at in N for text in (RULES, DOCUMENT)]
    findings = analyse(records, tmp_path)["findings"]
    assert [(finding["kind"], finding["application"]) for finding in findings] == [("volatile_value", None)]
    assert "2 different prompts" in findings[0]["detail"]


def test_a_template_that_drops_old_reasoning_is_blamed_and_not_the_application(tmp_path):
    template = tmp_path / "thinking.jinja"
    template.write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if loop.revindex == 2 %}{{ m.reasoning }}{% endif %}"
        "{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    )
    thought = lambda m: {**m, "reasoning": Writer(len(m["content"])).text(2)} if m["role"] == "assistant" else m  # noqa: E731
    records = [chat(*map(thought, history)) for history in Writer().conversations(3, 5)]
    assert [finding["kind"] for finding in analyse(records, tmp_path, "--chat-template", template)["findings"]] == [
        "template"
    ]


def test_the_models_own_arguments_are_never_sorted(tmp_path):
    w, records = Writer(), []
    for _ in range(8):
        arguments, asked, result = {"z": w.words(3), "a": w.words(3)}, user(w.question()), w.text(20)
        for sort in (False, True):
            call = {"id": "c", "function": {"name": "tool_0", "arguments": json.dumps(arguments, sort_keys=sort)}}
            records.append(
                chat(asked, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result})
            )
    [finding] = analyse(records, tmp_path)["findings"]
    assert (finding["where"], finding["hit_rate_after_fix"]) == ("messages[1].tool_calls", None)
    assert "do not sort" in finding["advice"]


def test_an_early_break_is_flagged_and_the_first_prompt_is_cold(tmp_path):
    w = Writer()
    summary = analyse(
        [chat(system(f"{PASSAGES[0][:150]}\nTicket {at}\n{RULES}"), user(w.question())) for at in N], tmp_path
    )
    assert (summary["leading_block_misses"], summary["avoidable_leading_block_misses"], summary["early_breaks"]) == (
        1,
        0,
        23,
    )


@pytest.mark.parametrize("order", ["clock opening json", "clock json opening", "opening clock json"])
def test_a_clock_and_a_shuffled_json_that_two_sorts_of_prompt_share_are_both_fixed(order, tmp_path):
    w = Writer()
    openings, members, records = [w.text(4), w.text(4)], [(name, w.text(1)) for name in "abcdefgh"], []
    for at in range(60):
        settings = f"Settings: {json.dumps(dict(w.shuffled(members)))}"
        lines = {"clock": f"Time: 09:00:{at:02}", "opening": openings[at % 2], "json": settings}
        records.append(chat(system("\n".join(map(lines.get, order.split()))), user(f"{at}: {w.text(2)}")))
    summary = report(write_lines(tmp_path / "log.jsonl", records), "--write-fixed", tmp_path / "fixed.jsonl")
    assert [finding["kind"] for finding in summary["findings"]] == ["volatile_value", "unstable_order"]
    assert summary["hit_rate_after_plan"] > 0.7
    kept = {record["messages"][0]["content"] for record in read_lines(tmp_path / "fixed.jsonl")}
    assert sorted(at for text in kept for at in (0, 1) if openings[at] in text and "Settings" in text) == [0, 1]


@pytest.mark.parametrize(
    ("values", "name"),
    [
        (("027cd9ab-3813-37a6-87e1-fdc1a1b851b5", "04549759-7493-3af2-7ac2-47f23f704261"), "id"),
        (("2026-09-21", "2026/9/22"), "date"),
        (("2026年3月1日", "2026-03"), "date"),
    ],
)
def test_a_uuid_is_not_taken_for_a_date(values, name):
    assert name_of(values) == name
