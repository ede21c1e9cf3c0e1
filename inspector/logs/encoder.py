"""From requests to the token ids that a server would see."""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from engine.config import DEFAULT_MODEL
from engine.errors import RequestError
from engine.text.chat import Chat
from engine.text.store import load_tokenizer
from engine.text.tokenizer import Tokenizer
from inspector.logs.request import Request, Skipped, Text, Tokens
from inspector.logs.templates import Templates

# Enough for the tokenizer to use every core.
_BATCH = 64


@dataclass(frozen=True, slots=True)
class TextOptions:
    """None where the user named nothing."""

    model: str | None = None
    chat_template: str | None = None

    @property
    def model_name(self) -> str:
        return self.model or DEFAULT_MODEL


@dataclass(frozen=True, slots=True)
class Encoded:
    index: int
    request: Request
    token_ids: "array[int]"


class Encoder:
    def __init__(self, options: TextOptions) -> None:
        self.options = options
        # Whether our template stood in for the server's.
        self.estimated = False
        # What the user should know, with the number of requests that each concerns.
        self.notes: Counter[str] = Counter()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.options.model_name)

    @cached_property
    def _templates(self) -> Templates:
        return Templates(self.tokenizer, self.options.chat_template)

    def load(self) -> None:
        """Load the tokenizer and template now, rather than with the first request that needs them."""
        _ = self._templates

    def has_template(self, chat: Chat) -> bool:
        return self._templates.own(chat) is not None

    def encode(self, request: Request) -> "array[int]":
        result = next(self.encode_all([request]))
        if isinstance(result, Skipped):
            raise RequestError(result.reason)
        return result.token_ids

    def encode_all(self, requests: Sequence[Request]) -> Iterator[Encoded | Skipped]:
        for start in range(0, len(requests), _BATCH):
            batch = requests[start : start + _BATCH]
            prepared = [self._prepare(request) for request in batch]
            texts = [item for item in prepared if isinstance(item, str)]
            # A template writes its own special tokens.
            tokenized = iter(self.tokenizer.encode_batch(texts, add_special_tokens=False) if texts else ())
            for index, (request, item) in enumerate(zip(batch, prepared, strict=True), start):
                if isinstance(item, Skipped):
                    yield item
                elif ids := next(tokenized) if isinstance(item, str) else item:
                    yield Encoded(index, request, array("I", ids))
                else:
                    yield Skipped(request.place, "The prompt is empty.")

    def quote(self, prompt: Encoded, start: int, end: int) -> str:
        ids = prompt.token_ids[start:end]
        # Ready-made ids may come from any model. Through the default tokenizer they would read as nonsense.
        if isinstance(prompt.request.prompt, Tokens) and not self.options.model:
            return "ids " + " ".join(map(str, ids))
        return self.tokenizer.decode(ids)

    def _prepare(self, request: Request) -> str | Sequence[int] | Skipped:
        match request.prompt:
            case Tokens(ids):
                return ids
            case Text(text):
                return self.tokenizer.encode(text, add_special_tokens=True)
            case Chat() as chat:
                try:
                    return self._render(chat)
                except RequestError as error:
                    return Skipped(request.place, str(error))

    def _render(self, chat: Chat) -> str:
        choice = self._templates.own(chat)
        if choice is None:
            self.notes[
                f"{self.tokenizer.name} has no chat template, so a built-in one stands in and the result is an "
                "estimate. Pass --chat-template FILE for exact counts."
            ] += 1
            choice = self._templates.built_in
        elif choice.dropped(chat) and self.options == TextOptions():
            self.notes[
                "The default model's chat template ignores tools, so a built-in one that keeps them stands in and "
                "the result is an estimate. Pass your server's --model or --chat-template for exact counts."
            ] += 1
            choice = self._templates.built_in
        elif dropped := choice.dropped(chat):
            self.notes[
                f"{choice.template.name} ignores {' and '.join(dropped)}, so they are not in these prompts. "
                "If your server uses another template, pass it with --chat-template."
            ] += 1
        self.estimated |= choice.built_in
        return choice.template.render(chat)
