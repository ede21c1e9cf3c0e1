"""A layout gives the prompt and the ids that a render does, or it gives nothing."""

import random
from datetime import datetime
from itertools import chain

import pytest

from engine.errors import RequestError
from engine.text.chat import Chat
from engine.text.layouts import Layouts
from engine.text.template import ChatTemplate
from tests.engine.test_template import FAMILIES, TOOLS, real_templates

USUAL = ["Hello there.", "x", "Two\nlines", " spaces around ", "\nnewlines around\n", "世界 <b>&'\"", "a<|im_end|>b"]
# Each is something that a real template looks for.
ODD = ["", " \n", "<think>\nHm.\n</think>\n\nYes", "<tool_response>1</tool_response>", "/nothink", "None", "user"]


class CutsAnywhere:
    """The test's tokenizer lacks most templates' special tokens."""

    def first_cut(self, text):
        return 0


@pytest.fixture(autouse=True)
def traces_at_once(monkeypatch):
    monkeypatch.setattr("engine.text.layouts._WORTH_A_TRACE", 1)


def chats(rng, texts, number):
    tools = tuple(TOOLS)
    for _ in range(number):
        roles = ["system"] * rng.randint(0, 1) + ["user", "assistant"] * rng.choice([0, 2]) + ["user"]
        messages = tuple({"role": role, "content": rng.choice(texts)} for role in roles)
        yield Chat(messages, *rng.choice([((), {}), ((), {}), (tools, {}), ((), {"enable_thinking": False})]))


def laid_out(template, some, segments=None):
    """The chats that got a prompt from a layout, each with it. It has been compared with a render's."""
    layouts, now = Layouts(template, segments or CutsAnywhere()), datetime(2026, 5, 4)
    found = [(chat, framed) for chat in some if (framed := layouts.framed(chat, now))]
    assert [str(framed) for _, framed in found] == [template.render(chat, now) for chat, _ in found], template.name
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_real_templates_have_layouts_that_give_what_they_render(family):
    paths = [path for path in real_templates(family) if "training" not in path.name]
    rng, with_layout = random.Random(0), 0
    for path in rng.sample(paths, min(len(paths), 6)):
        template = ChatTemplate(path.name, path.read_text(encoding="utf-8"), {"bos_token": "<s>", "eos_token": "</s>"})
        with_layout += len(laid_out(template, chats(rng, USUAL * 3 + ODD, 80))) > 10
    assert with_layout >= min(len(paths), 6) / 2


def with_text(written):
    source = "{% for m in messages %}{% set t = m.content %}<|im_start|>" + written + "<|im_end|>{% endfor %}"
    return ChatTemplate(written, source, {})


@pytest.mark.parametrize(
    "written",
    [
        "{{ t | trim }}",
        "{{ t.lstrip() }}",
        "{{ ('\n' ~ t ~ ' ').rstrip() }}",
        "{{ t.strip('\n') }}",
        "{{ (t | trim).strip('x') }}",
        "{{ t.split('</think>')[-1] }}",
        "{{ t.replace('<b>', '') }}",
        "{{ t }}{{ '!' if t.endswith('.') }}{{ '?' if 'lines' in t }}",
        "{{ t }}{{ '!' if t == 'x' or t | trim in ['None', 'user'] }}",
        "{{ t }}{{ '!' if t in 'a user' }}",
        "{{ t }}{{ '!' if t | trim | length > 0 }}",
        "{% macro f(x) %}{{ x }}{% endmacro %}{{ f(t) | trim }}",
        "{{ strftime_now('%Y') }}{{ t }}",
    ],
)
def test_a_template_that_trims_or_searches_texts_has_a_layout_for_those_that_it_leaves_alone(written):
    assert laid_out(with_text(written), chats(random.Random(0), USUAL + ODD, 300))


@pytest.mark.parametrize(
    "written",
    [
        *("{{ t[:50] }}", "{{ t | truncate(900) }}", "{{ t | upper }}", "{{ t.title() }}", "{{ t | tojson }}"),
        *("{{ t | e }}", "{{ ('' | safe) + t }}", "{% autoescape true %}{{ t }}{% endautoescape %}", "{{ m }}"),
        *("{{ t }}{{ t }}", "{{ '%s' % t }}", "{{ '{}'.format(t) }}", "{% for c in t %}{{ c }}{% endfor %}"),
        "{% filter upper %}{{ t }}{% endfilter %}",
        *(
            "{{ t }}{{ '!' if " + condition + " }}"
            for condition in (
                *("t | length > 5", "t | length is even", "t[0] == 'x'", "t < 'a'", "'a' < t < 'z'", "t is lower"),
                *("t | first == 'x'", "t.count('x')", "t.split() | length > 1", "'x!' in t ~ '!'", "'x' in [t]"),
                *("m == messages[0]", "m == {'role': 'user', 'content': 'x'}", "loop.changed(t)", "{'x': 1}[t]"),
                *("{'x': 1}.get(t)", "{t: 1, 'x': 2} | length > 1", "[t].count('x')", "'x' in m.values()"),
                "messages | selectattr('content', 'eq', 'x') | list",
                "messages | map(attribute='content') | unique | list | length > 2",
                "messages | map(attribute='content.0') | first == 'x'",
            )
        ),
    ],
)
def test_a_template_that_looks_further_into_texts_has_no_layout(written):
    some = [chat for chat in chats(random.Random(0), USUAL, 20) if len(chat.messages) > 1]
    template = with_text(written)
    assert template.render(some[0])
    assert not laid_out(template, some)


@pytest.mark.parametrize("odd", [{"role": []}, {"content": None}, {"name": "Ada"}, {"tool_calls": []}])
def test_a_message_that_is_not_plain_is_left_to_a_render(odd):
    plain = {"role": "user", "content": "a"}
    some = [Chat((plain | odd,)), Chat((plain,)), Chat((plain | odd,))]
    assert [chat for chat, _ in laid_out(with_text("{{ t }}"), some)] == [some[1]]


def test_a_layout_is_not_used_on_another_day():
    template, chat = with_text("{{ strftime_now('%d') }}{{ t }}"), Chat(({"role": "user", "content": "a"},))
    layouts, days = Layouts(template, CutsAnywhere()), [datetime(2026, 5, day) for day in (1, 1, 2, 2)]
    written = [str(layouts.framed(chat, day))[12:15] for day in days]
    assert written == ["01a", "01a", "", "02a"]


def test_framed_prompts_have_the_ids_of_whole_ones(tokenizer):
    rng = random.Random(0)
    long = " ".join(rng.choices(["alpha", "beta", "gamma,"], k=900))
    template = ChatTemplate("default", tokenizer.spec.chat_templates["default"], tokenizer.spec.special_tokens)
    texts = [*USUAL, long, f"{long} more", f"09:15 {long[:1500]}", f"09:16 {long[:1500]}"]
    framed = [one for _, one in laid_out(template, chats(rng, texts, 120), tokenizer.segments)]
    found = tokenizer.segments.encode_framed(framed[:60]) + tokenizer.segments.encode_framed(framed[60:])
    assert len(found) == 120
    whole = tokenizer.encode_batch(list(map(str, framed)), add_special_tokens=False)
    assert [list(chain(*ids)) for ids in found] == whole


def test_half_a_character_gets_no_prompt():
    with pytest.raises(RequestError, match="half a character"):
        laid_out(with_text("{{ t }}"), [Chat(({"role": "user", "content": "\ud83d"},))])
    in_a_tool = Chat(({"role": "user", "content": "a"},), ({"name": "\ud83d"},))
    assert not laid_out(with_text("{{ tools[0].function.name }}{{ t }}"), [in_a_tool])
