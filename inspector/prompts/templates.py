"""Choosing the chat template for a request, and noticing what it leaves out."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import repeat
from operator import itemgetter
from pathlib import Path

from cachebox import LRUCache
from msgspec import Struct

from engine.errors import RequestError, UserError
from engine.text.chat import Chat, content_text
from engine.text.framed import Framed
from engine.text.layouts import Layouts
from engine.text.template import ChatTemplate
from engine.text.tokenizer import Tokenizer
from inspector.logs.request import Caveat

BUILT_IN = Path(__file__).with_name("fallback.jinja")
_FALLBACK_USED = Caveat(
    "The default model's chat template ignores tools, so a built-in one that keeps them stands in and the result "
    "is an estimate. Pass your server's --model or --chat-template for exact counts."
)

_WORD = re.compile(r"[A-Za-z0-9]{4,}(?: [A-Za-z0-9]+){0,3}")
_SETTINGS_KEPT = 256
_ROLE = itemgetter("role")
_PROBE = "probe_function"
_USER = {"role": "user", "content": "Hello"}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": ["a"]}
_TOOL = {"type": "function", "function": {"name": _PROBE, "description": "Probes.", "parameters": _SCHEMA}}
_CALL = {"id": "probecall", "type": "function", "function": {"name": _PROBE, "arguments": {"a": "b"}}}
_WITH_TOOLS = Chat((_USER,), (_TOOL,))
_WITH_CALL = Chat(
    (
        _USER,
        {"role": "assistant", "tool_calls": [_CALL]},
        {"role": "tool", "tool_call_id": "probecall", "content": "c"},
    )
)


class ProbedTemplate(Struct, frozen=True):
    """A template, and what a trial showed that it leaves out."""

    template: ChatTemplate
    drops_tools: bool
    drops_calls: bool

    def dropped(self, chat: Chat) -> list[str]:
        """What of this request never reaches the prompt."""
        dropped = ["tools"] if chat.tools and self.drops_tools else []
        if self.drops_calls and any(map(dict.get, chat.messages, repeat("tool_calls"))):
            dropped.append("tool calls")
        return dropped


class Templates:
    def __init__(
        self,
        tokenizer: Tokenizer,
        file: str | None,
        chats: Iterable[Chat],
        may_fall_back: bool,
        server_template: str | None,
    ) -> None:
        """With `may_fall_back`, the built-in template renders all `chats` if the model's ignores the tools of any."""
        self._tokenizer = tokenizer
        self._tokens = tokenizer.spec.special_tokens
        if file:
            sources, name = {"default": _read(file)}, f"The chat template {file}"
        elif server_template:
            sources, name = {"default": server_template}, "The server's chat template"
        else:
            sources, name = tokenizer.spec.chat_templates, f"The chat template of {tokenizer.name}"
        self._probed = {key: self._load(name, sources[key]) for key in ("default", "tool_use") if key in sources}
        source = BUILT_IN.read_text(encoding="utf-8")
        self._built_in = ChatTemplate("The built-in template", source, {})
        self._kept_roles = defaultdict[ChatTemplate, set[str]](set)
        self._layouts: dict[ChatTemplate, Layouts] = {}
        self._has_opener: LRUCache[tuple[ChatTemplate, str], bool] = LRUCache(_SETTINGS_KEPT)
        self._may_fall_back = may_fall_back
        self.uses_fallback_template = may_fall_back and any(
            (probed := self.model_template(chat)) and probed.dropped(chat) for chat in chats
        )

    def model_template(self, chat: Chat) -> ProbedTemplate | None:
        """The model's or the user's template, if there is one."""
        return (self._probed.get("tool_use") if chat.tools else None) or self._probed.get("default")

    def choose(self, chat: Chat) -> tuple[ChatTemplate, Caveat | None]:
        probed = self.model_template(chat)
        if probed is None:
            return self._built_in, Caveat(
                f"{self._tokenizer.name} has no chat template, so a built-in one stands in and the result is an "
                "estimate. Pass --chat-template FILE for exact counts."
            )
        dropped = probed.dropped(chat)
        if self.uses_fallback_template or (dropped and self._may_fall_back):
            return self._built_in, _FALLBACK_USED
        if not dropped:
            return probed.template, None
        text = (
            f"{probed.template.name} ignores {' and '.join(dropped)}, so they are not in these prompts. "
            "If your server uses another template, pass it with --chat-template."
        )
        return probed.template, Caveat(text, estimate=False)

    def reply_opener(self, template: ChatTemplate, chat: Chat, reply: str) -> str:
        """What the template puts before a reply's text. One trial shows whether it puts anything, and most do not."""
        key = (template, repr(chat.template_kwargs))
        if (has_opener := self._has_opener.get(key)) is None:
            has_opener = self._has_opener[key] = bool(template.reply_opener(_PROBE, chat.template_kwargs))
        begins_anew = chat.add_generation_prompt and not chat.continue_final_message
        return template.reply_opener(reply, chat.template_kwargs) if has_opener and begins_anew and reply else ""

    def watch_roles_anew(self) -> None:
        self._kept_roles.clear()

    def framed(self, template: ChatTemplate, chat: Chat, now: datetime | None) -> Framed | None:
        """Its prompt, if that is known without a render, and `dropped_roles` has nothing to learn from it."""
        if (layouts := self._layouts.get(template)) is None:
            layouts = self._layouts[template] = Layouts(template, self._tokenizer.segments)
        framed = layouts.framed(chat, now)
        return framed if framed and self._kept_roles[template].issuperset(map(_ROLE, chat.messages)) else None

    def dropped_roles(self, template: ChatTemplate, chat: Chat, rendered: str) -> Iterator[Caveat]:
        """Many templates pass over a role that they do not know. Each role is watched until it is seen kept."""
        kept = self._kept_roles[template]
        # The template has rendered these messages, so each has a role.
        if kept.issuperset(map(_ROLE, chat.messages)):
            return
        for role, message in {message["role"]: message for message in chat.messages}.items():
            if role not in kept:
                words = _WORD.findall(content_text(message.get("content") or "")[-200:])
                if words and words[-1] in rendered:
                    kept.add(role)
                elif words:
                    yield Caveat(
                        f"{template.name} leaves out the text of '{role[:20]}' messages, so it is not in these prompts."
                    )

    def _load(self, name: str, source: str) -> ProbedTemplate:
        if "messages" not in source or ("{%" not in source and "{{" not in source):
            raise UserError(f"{name} is no chat template: it has no Jinja that reads `messages`.")
        template = ChatTemplate(name, source, self._tokens)
        return ProbedTemplate(template, _drops_probe(template, _WITH_TOOLS), _drops_probe(template, _WITH_CALL))


def _drops_probe(template: ChatTemplate, chat: Chat) -> bool:
    try:
        return _PROBE not in template.render(chat)
    except RequestError:
        # Such a request is skipped with this error, so nothing is dropped unnoticed.
        return False


def _read(file: str) -> str:
    try:
        return Path(file).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read the chat template {file}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"The chat template {file} is not UTF-8 text. Save it as UTF-8.") from error
