"""Edit an earlier prompt and send it again."""

from dataclasses import replace
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Button, Input, Label, TextArea

from engine.cache.keys import MAX_TOKEN_ID
from engine.errors import RequestError
from engine.text.chat import Chat, Message
from inspector.logs.request import TYPED, Hashes, Prompt, Request, Text, Tokens
from inspector.wording import visible


class _Field(TextArea):
    """Shows control characters as pictures, and turns them back when the text is read."""

    def __init__(self, label: str, original: str) -> None:
        self._original = original
        self._pictures = {c: visible(c) for c in set(original) - {"\n", "\t"} if visible(c) != c}
        self._shown = original.translate(str.maketrans(self._pictures))
        super().__init__(self._shown, highlight_cursor_line=False)
        self._label = label

    def on_mount(self) -> None:
        self.border_title = self._label

    @property
    def value(self) -> str:
        if self.text == self._shown:
            return self._original
        text = self.text
        for character, picture in self._pictures.items():
            text = text.replace(picture, character)
        return text


class Editor(ModalScreen[Request | None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+s", "send", priority=True),
        Binding("escape", "dismiss", priority=True),
    ]
    AUTO_FOCUS = "_Field"

    def __init__(self, number: int, request: Request) -> None:
        super().__init__()
        self._number = number
        self._request = request
        self._fields = [_Field(label, text) for label, text in _texts(request.prompt)]

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as dialog:
            dialog.border_title = f"Edit prompt {self._number}"
            dialog.border_subtitle = "tab next field · ctrl+s send · esc cancel"
            yield VerticalScroll(*self._fields, can_focus=False)
            with Horizontal(id="actions"):
                yield Label("tenant")
                yield Input(visible(self._request.salt or ""), placeholder="public", compact=True)
                yield Button("Send", "primary", compact=True, action="screen.send")
                yield Button("Cancel", compact=True, action="screen.dismiss")

    def on_input_submitted(self) -> None:
        self.action_send()

    def action_send(self) -> None:
        salt: str | None = self.query_one(Input).value
        if salt == visible(self._request.salt or ""):
            salt = self._request.salt
        try:
            prompt = _with_texts(self._request.prompt, [field.value for field in self._fields])
        except RequestError as error:
            self.notify(str(error), severity="error", markup=False)
            return
        self.dismiss(replace(self._request, place=TYPED, prompt=prompt, salt=salt or None, output=None))


def _parts(message: Message) -> list[object]:
    content = message.get("content")
    return list(content) if isinstance(content, list) else [content]


def _text_of(part: object) -> str | None:
    text = part.get("text") if isinstance(part, dict) else part
    return text if isinstance(text, str) else None


def _texts(prompt: Prompt) -> list[tuple[str, str]]:
    """Each editable text, with its label. Tools and tool calls are sent again as they were."""
    match prompt:
        case Text(text):
            return [("prompt", text)]
        case Tokens(ids):
            return [("token ids", " ".join(map(str, ids)))]
        case Hashes():
            return []
        case Chat(messages):
            roles = ("system", "developer", "user", "assistant", "tool")
            return [
                (message["role"] if message.get("role") in roles else "message", text)
                for message in messages
                for text in map(_text_of, _parts(message))
                if text is not None
            ]


def _with_texts(prompt: Prompt, texts: list[str]) -> Prompt:
    match prompt:
        case Text():
            return replace(prompt, text=texts[0])
        case Tokens():
            words = texts[0].replace(",", " ").split()
            if not all(word.isdecimal() and len(word) <= 10 and int(word) <= MAX_TOKEN_ID for word in words):
                raise RequestError("Token ids are whole numbers with spaces between them.")
            return Tokens(tuple(map(int, words)))
        case Hashes():
            return prompt
        case Chat():
            edited = iter(texts)

            def edit(part: object) -> object:
                if _text_of(part) is None:
                    return part
                return {**part, "text": next(edited)} if isinstance(part, dict) else next(edited)

            def edit_message(message: Message) -> Message:
                parts = [edit(part) for part in _parts(message)]
                return {**message, "content": parts if isinstance(message.get("content"), list) else parts[0]}

            return replace(prompt, messages=tuple(map(edit_message, prompt.messages)))
