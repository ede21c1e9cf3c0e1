"""From requests to the token ids that a server would see."""

import copy
import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, cast

from msgspec import Struct
from msgspec.structs import replace

from engine.cache.kinds import Server
from engine.defaults import DEFAULT_MODEL
from engine.errors import RequestError, UserError
from engine.text.chat import Chat, checked_text, content_text
from engine.text.framed import Framed
from inspector.logs.log import Log
from inspector.logs.notes import Notes
from inspector.logs.request import Caveat, Hashes, Missing, Reply, Request, Skipped, Text, Tokens
from inspector.logs.times import date_of
from inspector.prompts import billing_header, messages_route
from inspector.prompts.tokenized import TokenizedRequest

if TYPE_CHECKING:
    from engine.text.template import ChatTemplate
    from engine.text.tokenizer import Tokenizer
    from inspector.prompts.templates import Templates

# Enough for the tokenizer to use every core.
_BATCH = 64
_IF_HOSTED = 'A hosted API\'s log needs no download with --cache openai or anthropic, or cache="openai" in Python.'


class TextOptions(Struct, frozen=True):
    """None where the user named nothing."""

    model: str | None = None
    chat_template: str | None = None
    tokenizer: str | None = None
    server: Server = Server.VLLM
    # The server's own chat template. The user's comes first.
    template_text: str | None = None
    # Only SGLang knows `extra_key`. Where no server is known, it keeps requests apart, as its sender meant it to.
    ignores_extra_key: bool = False
    # Whether the built-in tokenizer stands in for the default model's.
    is_built_in: bool = False

    @property
    def names_any(self) -> bool:
        return bool(self.names_tokenizer or self.chat_template or self.template_text)

    @property
    def model_name(self) -> str:
        return self.model or DEFAULT_MODEL

    @property
    def names_tokenizer(self) -> bool:
        return bool(self.model or self.tokenizer)


class EncoderState(Struct, frozen=True):
    """What an encoder has decided from its whole log. A worker, which sees only part of the log, is sent this."""

    options: TextOptions
    use_server_ids: bool
    uses_fallback_template: bool
    keeps_header: bool
    other_model: Caveat | None


class _Draft(Struct, frozen=True):
    """Text that is still to be tokenized, or ids."""

    prompt: str | Framed | Sequence[int]
    output: str | Sequence[int]
    # Whether the output ends with the last token sampled, which gets no KV.
    ends_with_last: bool


class Encoder:
    # `for_fixes` shares all that is in `__dict__`, so the notes are kept outside it.
    __slots__ = ("__dict__", "notes")
    # Whether a worker can make the same encoder from its options.
    runs_on_workers = True

    def __init__(self, options: TextOptions, log: Log | None = None, *, use_server_ids: bool = True) -> None:
        """Without `use_server_ids`, text is tokenized even where the log has its ids, as a model of ours needs."""
        self.options = options
        self.notes = Notes()
        # Text that was seen before is quicker to encode, which would tell one tenant of a server what another sent.
        self.remembers = True
        # A miss is diagnosed from text, so prompts of token ids are decoded. `serve` has no need of that.
        self.decodes_ids = True
        self._log = log or Log([], [])
        # A user who names a template wants it used, even where the log has the server's ids.
        self._use_server_ids = use_server_ids and not options.chat_template
        self._trace_ids: dict[int | str, int] = {}

    def state(self) -> EncoderState:
        settled = self.templates.uses_fallback_template, self._keeps_header, self._other_model
        return EncoderState(self.options, self._use_server_ids, *settled)

    def restore(self, state: EncoderState) -> None:
        self._use_server_ids, self.templates.uses_fallback_template = state.use_server_ids, state.uses_fallback_template
        self._keeps_header, self._other_model = state.keeps_header, state.other_model

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        # Imported late, here and below: a log of ids and the dashboard's first frame do without these libraries.
        from engine.text.pieces import PieceTokenizer
        from engine.text.store import load_tokenizer

        if self.options.is_built_in:
            return PieceTokenizer()
        try:
            return load_tokenizer(self.options.tokenizer or self.options.model_name)
        except UserError as error:
            if self.options.names_tokenizer or not self._log.requests:
                raise
            raise UserError(f"{error} {_IF_HOSTED}") from error

    @cached_property
    def templates(self) -> "Templates":
        from inspector.prompts.templates import Templates

        # The proxy had to choose a template as each request came, so its log is read in the same way.
        chats = (r.prompt for r in self._log.representatives if isinstance(r.prompt, Chat) and not r.proxied)
        may_fall_back = not self.options.names_any
        return Templates(self.tokenizer, self.options.chat_template, chats, may_fall_back, self.options.template_text)

    def load(self) -> None:
        """Load the tokenizer and template now, rather than with the first request that needs them."""
        _ = self.templates

    @property
    def loaded(self) -> bool:
        return "templates" in vars(self)

    def tokenizes(self, request: Request) -> bool:
        """Whether its ids come from our tokenizer."""
        return isinstance(request.prompt, Chat | Text) and not (request.server_ids and self._use_server_ids)

    def can_tokenize(self, request: Request) -> bool:
        """Whether our tokenizer would give ids that fit with its own."""
        decoded = isinstance(request.prompt, Tokens) and request.prompt.text is not None
        return decoded or self.tokenizes(request) or self._has_tokenizer_of(request)

    def decoded(self, prompt: TokenizedRequest) -> TokenizedRequest:
        """With its text, if it came as token ids and we know that they are our tokenizer's."""
        known = isinstance(prompt.request.prompt, Tokens) and self._has_tokenizer_of(prompt.request)
        return self.with_text(prompt) if known else prompt

    def with_text(self, prompt: TokenizedRequest) -> TokenizedRequest:
        """A prompt of token ids gains their text. Call it only if they came from our tokenizer."""
        if not isinstance(given := prompt.request.prompt, Tokens):
            return prompt
        return replace(
            prompt, request=replace(prompt.request, prompt=Tokens(given.ids, self.tokenizer.decode(given.ids)))
        )

    def for_fixes(self) -> "Encoder":
        """The same encoder, whose notes are not the log's. What either loads later, both have."""
        other = copy.copy(self)
        other.__dict__, other.notes = self.__dict__, Notes()
        return other

    def encode(self, request: Request) -> TokenizedRequest:
        result = next(self.encode_all([request]))
        if isinstance(result, Skipped):
            raise RequestError(result.reason)
        return result

    def encode_all(self, requests: Iterable[Request]) -> Iterator[TokenizedRequest | Skipped]:
        pending = map(self._as_served, requests)
        while batch := list(islice(pending, _BATCH)):
            yield from self._encode_drafts([(request, self._try_draft(request)) for request in batch])

    def encode_pack(self, requests: Iterable[Request]) -> list[TokenizedRequest | Skipped]:
        """Its notes do not depend on which requests this encoder had before, so any worker gives the same."""
        if self.loaded:
            self.templates.watch_roles_anew()
        return list(self.encode_all(requests))

    def _encode_drafts(self, batch: list[tuple[Request, _Draft | Skipped]]) -> Iterator[TokenizedRequest | Skipped]:
        drafts = [draft for _, draft in batch if isinstance(draft, _Draft)]
        prompts = [draft.prompt for draft in drafts if isinstance(draft.prompt, str)]
        framed = [draft.prompt for draft in drafts if isinstance(draft.prompt, Framed)]
        texts = prompts + [draft.output for draft in drafts if isinstance(draft.output, str)]
        try:
            # A template writes its own special tokens.
            ids = self._tokenized(texts) if texts else []
            of_framed = iter(self.tokenizer.segments.encode_framed(framed) if framed else ())
        except RequestError as error:
            # One by one, so that only the request at fault is skipped.
            for one in batch:
                skipped = Skipped(one[0].place, str(error), one[0].index)
                yield from self._encode_drafts([one]) if len(batch) > 1 else [skipped]
            return
        of_prompts, of_outputs = iter(ids), iter(ids[len(prompts) :])
        for request, draft in batch:
            if isinstance(draft, Skipped):
                yield draft
                continue
            if isinstance(draft.prompt, Framed):
                prompt = next(of_framed)
            else:
                prompt = next(of_prompts) if isinstance(draft.prompt, str) else (_as_array(draft.prompt),)
            output = _as_array(b"".join(next(of_outputs)) if isinstance(draft.output, str) else draft.output)
            yield self._finish(request, prompt, output[:-1] if draft.ends_with_last else output)

    def quote(self, prompt: TokenizedRequest, start: int, end: int) -> str:
        """Its tokens `start:end`, for a person to read."""
        request = prompt.request
        if isinstance(request.prompt, Hashes):
            return "hash ids " + " ".join(map(str, request.prompt.ids[prompt.ids_in(start) : -prompt.ids_in(-end)]))
        # Logged ids may come from any model. Through another's tokenizer they would read as nonsense.
        if self.can_tokenize(request):
            return self.tokenizer.decode_span(prompt.ids, start, end)
        if isinstance(request.prompt, Text):
            text = request.prompt.text
            return "≈ " + text[len(text) * start // prompt.num_tokens :][: 5 * (end - start)]
        return "ids " + " ".join(map(str, prompt.ids[start:end]))

    def _as_served(self, request: Request) -> Request:
        if request.salt_without_key is not None:
            salt = (request.salt_without_key or None) if self.options.ignores_extra_key else request.salt
            request = replace(request, salt=salt, salt_without_key=None)
        if request.with_header is not None:
            if self._keeps_header:
                self.notes.add(billing_header.KEPT, request.place)
            request = replace(
                request, prompt=request.with_header if self._keeps_header else request.prompt, with_header=None
            )
        if request.messages_api and isinstance(chat := request.prompt, Chat) and self.tokenizes(request):
            template = self.templates.choose(chat)[0]
            chat, caveat = messages_route.as_served(chat, request.messages_api, template, self.options.server)
            request = replace(request, prompt=chat, messages_api=None)
            if caveat:
                self.notes.add(caveat, request.place)
        return request

    @cached_property
    def _other_renderer(self) -> Caveat | None:
        from engine.text.renderer import own_renderer

        model = self.options.model or self.options.tokenizer
        if not (model and self.options.server is Server.VLLM and (renderer := own_renderer(model))):
            return None
        return Caveat(
            f"vLLM renders this model's chats with {renderer}, and we use Jinja, so the figures are estimates. For "
            "exact ones, log the server's token ids (return_token_ids)."
        )

    @cached_property
    def _keeps_header(self) -> bool:
        def length(request: Request, chat: Chat) -> int | None:
            made = next(self.for_fixes().encode_all([replace(request, prompt=chat, with_header=None, output=None)]))
            return made.num_tokens if isinstance(made, TokenizedRequest) else None

        has_any = any(request.with_header and request.reported_prompt_tokens for request in self._log.representatives)
        return has_any and billing_header.is_kept(self._log.requests, length)

    def _tokenized(self, texts: list[str]) -> "list[tuple[array[int], ...]]":
        if self.remembers:
            return self.tokenizer.segments.encode(texts)
        return [(array("I", ids),) for ids in self.tokenizer.encode_batch(texts, add_special_tokens=False)]

    def _has_tokenizer_of(self, request: Request) -> bool:
        return self.options.names_tokenizer or (request.model is not None and self._is_in_use(request.model))

    def _is_in_use(self, model: str) -> bool:
        names = (self.options.model_name, self.options.tokenizer or "")
        return model.lower().rstrip("/").rpartition("/")[2] in (n.lower().rstrip("/").rpartition("/")[2] for n in names)

    def _finish(
        self, request: Request, prompt: "tuple[array[int], ...]", output: "array[int]"
    ) -> TokenizedRequest | Skipped:
        num_tokens, step = sum(map(len, prompt)), 1
        if isinstance(request.prompt, Hashes):
            num_tokens, step = request.prompt.num_tokens, self._log.trace_block_size or 1
        if not num_tokens:
            return Skipped(request.place, "The prompt is empty.", request.index)
        for caveat in request.caveats:
            self.notes.add(caveat, request.place)
        # A server's name for a model is often not the hub's, so a tokenizer that it or the user named is trusted.
        if request.model and self.tokenizes(request) and not self._has_tokenizer_of(request):
            self.notes.add(self._other_model or self._unknown_model([request.model]), request.place)
        model = request.model or self.options.model_name
        made = TokenizedRequest(request, prompt, num_tokens, output, model, step)
        return self.decoded(made) if self.decodes_ids else made

    @cached_property
    def _other_model(self) -> Caveat | None:
        if not self._log.requests:
            return None
        logged = (request.model for request in self._log.representatives)
        return self._unknown_model(list(dict.fromkeys(name for name in logged if name and not self._is_in_use(name))))

    def _unknown_model(self, names: list[str]) -> Caveat:
        listed = ", ".join(name[:80] for name in names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        return Caveat(
            f"The log names {listed or 'another model'}, but the tokenizer in use is {self.tokenizer.name}. For exact "
            "counts pass --model with that model's hub name or folder, or --tokenizer with a copy of its tokenizer.",
        )

    def _try_draft(self, request: Request) -> _Draft | Skipped:
        try:
            return self._draft(request)
        except RequestError as error:
            return Skipped(request.place, str(error), request.index)

    def _draft(self, request: Request) -> _Draft:
        given, output = request.prompt, request.output
        if isinstance(given, Hashes):
            full = given.ids[: given.num_tokens // (self._log.trace_block_size or 1)]
            try:
                # The quick way. The two arrays accept only 0 to 2**31 - 1, the ids that `_trace_id` would not change.
                return _Draft(array("I", array("i", cast("tuple[int, ...]", full))), (), False)
            except (TypeError, OverflowError):
                return _Draft(list(map(self._trace_id, full)), (), False)
        if isinstance(given, Missing):
            raise RequestError("The prompt is empty.")
        template = None
        prompt: str | Framed | Sequence[int]
        if isinstance(given, Tokens):
            prompt = given.ids
        elif request.server_ids and self._use_server_ids:
            prompt = request.server_ids.ids
        elif isinstance(given, Text):
            prompt = checked_text(given.text)
            if given.add_special_tokens and self.tokenizer.adds_special_tokens:
                prompt = self.tokenizer.encode(prompt, add_special_tokens=True)
        else:
            template, prompt = self._rendered(request, given)
        if isinstance(output, Tokens):
            return _Draft(prompt, output.ids, True)
        if output is None:
            return _Draft(prompt, (), False)
        try:
            return self._with_reply(request, prompt, output, template)
        except RequestError as error:
            self.notes.add(Caveat(f"The reply's blocks are not cached here. {error}", estimate=False), request.place)
            return _Draft(prompt, (), False)

    def _rendered(self, request: Request, chat: Chat) -> "tuple[ChatTemplate, str | Framed]":
        templates, now = self.templates, date_of(request)
        template, caveat = templates.choose(chat)
        framed = templates.framed(template, chat, now) if self.remembers else None
        text = "" if framed else checked_text(template.render(chat, now))
        dropped = () if framed else templates.dropped_roles(template, chat, text)
        for noted in filter(None, (caveat, self._other_renderer, *dropped)):
            self.notes.add(noted, request.place)
        return template, framed or text

    def _trace_id(self, given: int | str) -> int:
        """Its own number where that fits, so that a person can find it in the trace."""
        if isinstance(given, int) and 0 <= given < 2**31:
            return given
        return self._trace_ids.setdefault(given, 2**31 + len(self._trace_ids))

    def _with_reply(
        self, request: Request, prompt: str | Framed | Sequence[int], reply: Reply, template: "ChatTemplate | None"
    ) -> _Draft:
        if not self.can_tokenize(request):
            raise RequestError("It is text and the prompt is token ids: pass the --model that they came from.")
        chat, message = request.prompt, reply.message
        only_text = not any(message.get(key) for key in ("tool_calls", "reasoning", "reasoning_content", "thinking"))
        if only_text or template is None or not isinstance(chat, Chat) or not isinstance(prompt, str | Framed):
            text = content_text(message.get("content", ""))
            opener = self.templates.reply_opener(template, chat, text) if template and isinstance(chat, Chat) else ""
            # Unless it was cut off, an end-of-turn token followed, and that was the last one sampled.
            return _Draft(prompt, checked_text(opener + text), reply.cut_off)
        # Calls and reasoning were generated in the form that the template gives them, up to its end of turn.
        answered = replace(chat, messages=(*chat.messages, message), add_generation_prompt=False)
        whole = template.render(replace(answered, continue_final_message=False), date_of(request))
        asked = str(prompt)
        shared = len(asked) if whole.startswith(asked) else len(os.path.commonprefix([asked, whole]))  # noqa: RUF071
        return _Draft(prompt, checked_text(whole[shared:].rstrip()), True)


def _as_array(ids: Sequence[int]) -> "array[int]":
    return ids if isinstance(ids, array) else array("I", ids)
