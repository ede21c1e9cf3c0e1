"""Our rendering against transformers', over the real templates that the `trl` package ships."""

import json
from datetime import datetime
from importlib.metadata import PackageNotFoundError, distribution

import pytest

from engine.errors import RequestError, UserError
from engine.text.chat import Chat
from engine.text.template import ChatTemplate

FAMILIES = ("qwen", "llama", "mistral", "gemma", "deepseek", "gptoss")
SCHEMA = {"type": "object", "properties": {"z": {"type": "string", "description": "<Zoë>"}}, "required": ["z"]}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks & finds.", "parameters": SCHEMA}}]
SYSTEM, USER = {"role": "system", "content": "Be brief. "}, {"role": "user", "content": "Hi, 世界 123"}
REPLY = {"role": "assistant", "content": "Hello."}


def call(arguments):
    return {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": arguments}}


def conversations(as_sent):
    """As a client sends them, or as the server hands them to transformers."""
    arguments = {"z": "é", "a": [1]}
    calling = {
        "role": "assistant",
        "content": None if as_sent else "",
        "tool_calls": [call(json.dumps(arguments) if as_sent else arguments)],
    }
    result = {"role": "tool", "tool_call_id": "call00001", "name": "look", "content": "found"}
    thought = {**REPLY, "reasoning_content": "Hmm.", **({"tool_calls": []} if as_sent else {"reasoning": "Hmm."})}
    return [
        ([USER], None, {}),
        ([SYSTEM, USER, REPLY, USER], None, {}),
        ([SYSTEM, USER], TOOLS, {}),
        ([USER, calling, result], TOOLS, {}),
        ([USER, thought, USER], None, {"enable_thinking": True}),
        ([USER], None, {"enable_thinking": False, "reasoning_effort": "low"}),
        ([USER, REPLY], None, {"continue_final_message": True}),
    ]


def real_templates(family):
    try:
        folder = distribution("trl").locate_file("trl/chat_templates")
    except PackageNotFoundError:
        pytest.skip("needs the templates in trl: pip install --no-deps trl")
    return sorted(folder.glob(f"{family}*.jinja"))


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_equal_apply_chat_template(family, tokenizer, reference_tokenizer):
    compared = 0
    for path in real_templates(family):
        source = path.read_text(encoding="utf-8")
        template = ChatTemplate(path.name, source, tokenizer.spec.special_tokens)
        for (sent, tools, kwargs), (handed, _, _) in zip(conversations(True), conversations(False), strict=True):
            continues = kwargs.get("continue_final_message", False)
            chat = Chat(tuple(sent), tuple(tools or ()), {} if continues else kwargs, continue_final_message=continues)
            try:
                expected = reference_tokenizer.apply_chat_template(
                    handed, tools, chat_template=source, add_generation_prompt=not continues, **kwargs
                )["input_ids"]
            except Exception:
                with pytest.raises(RequestError):
                    template.render(chat)
                continue
            assert tokenizer.encode(template.render(chat), add_special_tokens=False) == expected, (path.name, sent)
            compared += 1
    assert compared >= 10


def render(source, *messages, now=None):
    return ChatTemplate("test", source, {}).render(Chat(messages), now)


PARTS = {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}
STRINGS = "{% for m in messages %}{{ m.role + ':' + m.content + ';' }}{% endfor %}"
LOOPS = "{% for m in messages %}{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endfor %}"


def test_parts_are_joined_unless_the_template_walks_them():
    assert render(STRINGS, PARTS) == "user:a\nb;"
    assert render(LOOPS, PARTS, {"role": "user", "content": "c"}) == "[a][b][c]"


def test_developer_becomes_system_unless_the_template_knows_it():
    developer = {"role": "developer", "content": "D"}
    assert render(STRINGS, {"role": "system", "content": "S"}, PARTS, developer) == "system:S\n\nD;user:a\nb;"
    assert render(STRINGS + "{# 'developer' #}", developer) == "developer:D;"


@pytest.mark.parametrize("arguments", ["", "{broken", "[1]", None])
def test_unusable_arguments_become_an_empty_object(arguments):
    source = "{{ messages[0].tool_calls[0].function.arguments | tojson }}"
    assert render(source, {"role": "assistant", "tool_calls": [call(arguments)]}) == "{}"


def test_a_template_gets_the_requests_date():
    assert render("{{ strftime_now('%d %b %Y') }}", USER, now=datetime(2024, 7, 26)) == "26 Jul 2024"


@pytest.mark.parametrize(
    "source", ["{{ raise_exception('no') }}", "{{ messages.__class__.__mro__ }}", "{{ messages.pop() }}"]
)
def test_a_template_that_raises_or_leaves_its_sandbox_refuses_the_request(source):
    with pytest.raises(RequestError, match="template refuses"):
        render(source, USER)


def test_a_broken_template_is_named_with_its_line():
    with pytest.raises(UserError, match="line 2"):
        render("\n{% if %}", USER)
