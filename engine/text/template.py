"""Chat templates, rendered as transformers renders them, but without importing it."""

import contextlib
import copy
import json
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn, Protocol, TypeVar

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from engine.errors import RequestError, TemplateLimitError, UserError, first_line
from engine.text.chat import Chat, Message, content_text, server_messages, server_tools
from engine.text.sandbox import Sandbox
from engine.text.shared import once
from engine.text.tracing import TracingSandbox

# Marks where a message to be continued ends. Its last space shows whether the template trims.
_END_MARK = "PREFIX_INSPECT_END_OF_MESSAGE "
_QUESTION = {"role": "user", "content": "Question"}
_ANSWER = {"role": "assistant", "content": "Answer"}
_TWO_SYSTEM_TURNS = (
    {"role": "system", "content": "First"},
    _QUESTION,
    {"role": "system", "content": _END_MARK},
    _QUESTION,
)
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


S = TypeVar("S", bound=Sandbox)


class Time(Protocol):
    def strftime(self, form: str, /) -> str: ...


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only passes its body through."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter sorts keys and escapes HTML.
    return _json(value, ensure_ascii, indent, separators and tuple(separators), sort_keys)


@once
def _json(value: object, ensure_ascii: bool, indent: int | None, separators: Any, sort_keys: bool) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _environment(kind: type[S]) -> S:
    environment = kind(extensions=[_GenerationTag, loopcontrols])
    environment.filters["tojson"] = _tojson
    environment.globals["raise_exception"] = _raise_exception
    return environment


class ChatTemplate:
    def __init__(self, name: str, source: str, special_tokens: Mapping[str, str]) -> None:
        self.name = name
        self._sandbox = environment = _environment(Sandbox)
        self._defaults = {**environment.globals, **special_tokens, "documents": None}
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"{name} is not valid Jinja, at line {error.lineno}: {error.message}") from error
        self._source = source
        self._tree = environment.parse(source)
        self._loops_over_parts = _loops_over_parts(self._tree)
        self._knows_developer = '"developer"' in source or "'developer'" in source
        self._needs_parts = False
        if self._loops_over_parts:
            # Some vision templates take nothing else, and drop a string without a word.
            with contextlib.suppress(RequestError):
                self._needs_parts = True
                plain = self._render([{"role": "user", "content": _END_MARK}], Chat(()), None)
                self._needs_parts = _END_MARK.rstrip() not in plain

    def render(self, chat: Chat, now: Time | None = None) -> str:
        """`now` is when the request was made; some templates write the date."""
        messages = server_messages(chat, keep_parts=self._loops_over_parts, knows_developer=self._knows_developer)
        if not messages:
            raise RequestError("The request has no messages.")
        if chat.continue_final_message:
            messages[-1] = {**messages[-1], "content": content_text(messages[-1]["content"]) + _END_MARK}
        if self._needs_parts:
            for at, message in enumerate(messages):
                if isinstance(message["content"], str) and message["role"] != "tool":
                    messages[at] = {**message, "content": [{"type": "text", "text": message["content"]}]}
        text = self._render(messages, chat, now)
        return _cut_at_mark(text) if chat.continue_final_message else text

    def traced(self) -> tuple["ChatTemplate", TracingSandbox]:
        """The same template, in a sandbox that watches what it does with placeholders."""
        other = copy.copy(self)
        other._sandbox = sandbox = _environment(TracingSandbox)
        other._template = sandbox.compile_watched(self._source)
        return other, sandbox

    @cached_property
    def history_switches(self) -> list[dict[str, bool]]:
        """The settings of its own variables that change how earlier turns are rendered, and not a first one."""
        first, later = (_QUESTION,), (_QUESTION, {**_ANSWER, "reasoning": "Thought"}, _QUESTION)
        switches = []
        for name in sorted(meta.find_undeclared_variables(self._tree)):
            with contextlib.suppress(RequestError):
                on, off = (
                    [self.render(Chat(chat, (), {name: value})) for chat in (first, later)] for value in (True, False)
                )
                switches += [{name: True}, {name: False}] if on[0] == off[0] and on[1] != off[1] else []
        return switches

    @cached_property
    def passes_vllms_trial(self) -> bool:
        """vLLM tries a later system message without special tokens or functions, so any error counts as a refusal."""
        bare = Sandbox(extensions=[loopcontrols])
        variables = {**bare.globals, "messages": list(_TWO_SYSTEM_TURNS), "add_generation_prompt": False}
        try:
            bare.render(bare.from_string(self._source), self.name, variables)
        except TemplateLimitError:
            raise
        except Exception:  # a template can raise anything that Python can
            return False
        return True

    @cached_property
    def keeps_inline_system(self) -> bool:
        try:
            return _END_MARK.rstrip() in self.render(Chat(_TWO_SYSTEM_TURNS))
        except RequestError:
            return False

    @cached_property
    def effort_without_thinking(self) -> str:
        """`none`, unless the template refuses that, or renders it as it does some real effort."""

        def rendered(effort: str) -> str | None:
            with contextlib.suppress(RequestError):
                arguments = {"enable_thinking": effort != "none", "reasoning_effort": effort}
                return self.render(Chat((_QUESTION,), (), arguments))
            return None

        return "low" if rendered("none") in (None, *map(rendered, _EFFORTS)) else "none"

    def reply_opener(self, reply: str, arguments: Mapping[str, Any]) -> str:
        """What it writes between its generation prompt and a reply's text, which the model therefore generated."""
        asked = Chat((_QUESTION,), (), arguments)
        answered = Chat((_QUESTION, {**_ANSWER, "content": reply}), (), arguments, add_generation_prompt=False)
        try:
            prompt, whole = self.render(asked), self.render(answered)
        except RequestError:
            return ""
        start = whole.find(reply.strip(), len(prompt)) if whole.startswith(prompt) else -1
        return whole[len(prompt) : start].removesuffix(reply[: len(reply) - len(reply.lstrip())]) if start > 0 else ""

    def _render(self, messages: list[Message], chat: Chat, now: Time | None) -> str:
        variables: dict[str, Any] = {
            **self._defaults,
            **chat.template_kwargs,
            "messages": messages,
            "tools": server_tools(chat),
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
            "strftime_now": (now or datetime.now()).strftime,
        }
        try:
            return self._sandbox.render(self._template, self.name, variables)
        except TemplateLimitError:
            raise
        except Exception as error:  # a template can raise anything that Python can
            raise RequestError(f"The chat template refuses this request: {first_line(error)}") from error


def _cut_at_mark(text: str) -> str:
    before, mark, after = text.rpartition(_END_MARK.rstrip())
    if not mark:
        raise RequestError("The chat template leaves out the message that is to be continued.")
    return before if after.startswith(" ") else before.rstrip()


def _loops_over_parts(tree: nodes.Template) -> bool:
    """Whether the template walks a message's content itself. If not, the server joins the parts for it."""
    parameters = {macro.name: [argument.name for argument in macro.args] for macro in tree.find_all(nodes.Macro)}
    names = {"content"}
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Name):
            passed = zip(parameters.get(call.node.name, ()), call.args, strict=False)
            names |= {name for name, value in passed if _is_content(value, set())}
    return any(_is_content(loop.iter, names) for loop in tree.find_all(nodes.For))


def _is_content(node: nodes.Node | None, names: set[str]) -> bool:
    match node:
        case nodes.Getattr(attr="content") | nodes.Getitem(arg=nodes.Const(value="content")):
            return True
        case nodes.Filter() | nodes.Getitem(arg=nodes.Slice()):
            return _is_content(node.node, names)
        case nodes.Name():
            return node.name in names
    return False
