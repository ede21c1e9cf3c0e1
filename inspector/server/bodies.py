"""The request bodies of the chat and completions routes, checked and turned into prompts; and the API's errors."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from engine.cache.keys import MAX_TOKEN_ID
from engine.config import SamplingParams
from engine.text.chat import Chat
from inspector.logs.formats.openai_chat import with_effort
from inspector.logs.request import Prompt, Text, Tokens
from inspector.server.unsupported import changes_reply

MOST_CHOICES = 128
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_TokenId = Annotated[int, Meta(ge=0, le=MAX_TOKEN_ID)]
_Limit = Annotated[int, Meta(ge=1, le=2**31)]
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class _StreamOptions(Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class Body(Struct):
    model: str | None = None
    max_tokens: _Limit | None = None
    max_completion_tokens: _Limit | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: Annotated[int, Meta(ge=-(2**62), le=2**62)] | None = None
    stop: str | Annotated[list[str], Meta(max_length=64)] | None = None
    stop_token_ids: list[_TokenId] | None = None
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] | None = None
    stream: bool | None = False
    stream_options: _StreamOptions | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    ignore_eos: bool | None = False
    return_token_ids: bool | None = False

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def limit(self) -> int:
        raise NotImplementedError

    def samplings(self) -> Iterator[SamplingParams]:
        """One for each of `n`."""
        params = SamplingParams(
            max_tokens=self.limit(),
            temperature=1.0 if self.temperature is None else self.temperature,
            top_p=1.0 if self.top_p is None else self.top_p,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
            stop_token_ids=tuple(self.stop_token_ids or ()),
            ignore_eos=bool(self.ignore_eos),
        )
        params.check()
        return (replace(params, seed=None if self.seed is None else self.seed + at) for at in range(self.n or 1))


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def prompts(self) -> list[Prompt]:
        tools, kwargs = tuple(self.tools or ()), self.chat_template_kwargs or {}
        if self.reasoning_effort is not None:
            kwargs = with_effort(kwargs, self.reasoning_effort)
        if self.documents is not None:
            kwargs = {**kwargs, "documents": self.documents}
        return [Chat(tuple(self.messages), tools, kwargs, self.add_generation_prompt, self.continue_final_message)]

    def limit(self) -> int:
        # Without a limit, the context or the pool ends the reply.
        return self.max_completion_tokens or self.max_tokens or 2**31


class CompletionBody(Body, kw_only=True):
    prompt: str | list[str | _TokenId | list[_TokenId]]
    add_special_tokens: bool = True

    def prompts(self) -> list[Prompt]:
        items = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        if not (ids := [item for item in items if isinstance(item, int)]) and items:
            texts = (item for item in items if not isinstance(item, int))
            return [Text(item, self.add_special_tokens) if isinstance(item, str) else Tokens(item) for item in texts]
        if not ids or len(ids) < len(items):
            raise ApiError(400, "prompt must be a string, a list of token ids, or a list of those.", param="prompt")
        return [Tokens(ids)]

    def limit(self) -> int:
        return self.max_completion_tokens or self.max_tokens or 16


B = TypeVar("B", bound=Body)


def parse(raw: bytes, kind: type[B]) -> B:
    try:
        given = msgspec.json.decode(raw, type=dict[str, Any])
        body = msgspec.convert(given, kind)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        half = not isinstance(error, msgspec.ValidationError) and _SURROGATE.search(raw)
        hint = " Its text may have half a character: a lone surrogate." if half else ""
        raise ApiError(400, f"The request body is unusable: {str(error)[:300]}.{hint}") from error
    for name, value in given.items():
        if name not in kind.__struct_fields__ and changes_reply(name, value, is_greedy=body.temperature == 0):
            message = f"{name} is not supported by this server, and this value would change the reply. Leave it out."
            raise ApiError(400, message, "unsupported_parameter", name)
    return body


class ApiError(Exception):
    """An error in OpenAI's shape."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> dict[str, Any]:
        kind = _ERROR_TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
