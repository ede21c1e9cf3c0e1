"""Wrappers for the HTTP clients that the providers' SDKs use. Each passes its arguments and its result on untouched.

They sit above the transport, which is where mocks and cassettes step in. A reply is copied only as its reader reads it.
"""

import base64
import json
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any
from urllib.parse import quote

from inspector.capturing.call import Call

# Takes a request's method, URL, content encoding and body. Gives None for one that is not collected.
Begin = Callable[[str, str, str, object], Call | None]
Method = Callable[..., Any]

# One client may send through another, as httpx does through aiohttp.
_is_sending: ContextVar[bool] = ContextVar("is_sending", default=False)
_BEDROCK_ROUTES = {
    "Converse": "converse",
    "ConverseStream": "converse-stream",
    "InvokeModel": "invoke",
    "InvokeModelWithResponseStream": "invoke-with-response-stream",
}


@contextmanager
def _sending(begin: Begin, method: str, url: object, encoding: str, body: object) -> Iterator[Call | None]:
    call = None if _is_sending.get() else begin(method, str(url), encoding, body)
    token = _is_sending.set(call is not None or _is_sending.get())
    try:
        yield call
    finally:
        _is_sending.reset(token)


def _copied(chunks: Iterator[Any], call: Call) -> Iterator[Any]:
    for chunk in chunks:
        call.add(chunk)
        yield chunk


async def _copied_async(chunks: AsyncIterator[Any], call: Call) -> AsyncIterator[Any]:
    async for chunk in chunks:
        call.add(chunk[0] if isinstance(chunk, tuple) else chunk)
        yield chunk


def _follow(reply: Any, name: str, copy: Callable[[Any], Any]) -> None:
    """What this one object's method returns goes through `copy`."""
    read = getattr(reply, name)
    setattr(reply, name, lambda *args, **kwargs: copy(read(*args, **kwargs)))


def _sending_httpx(begin: Begin, request: Any) -> Any:
    # A body that is itself a stream has no `_content`, and reading it would use it up.
    body = getattr(request, "_content", None)
    return _sending(begin, request.method, request.url, request.headers.get("content-encoding", ""), body)


def _httpx_reply(response: Any, call: Call | None) -> Any:
    if call:
        call.answered(response.status_code, response.headers.get("content-type", ""))
        if hasattr(response, "_content"):
            call.add(response.content)
        else:
            _follow(response, "iter_bytes", lambda chunks: _copied(chunks, call))
            _follow(response, "aiter_bytes", lambda chunks: _copied_async(chunks, call))
    return response


def httpx_send(send: Method, begin: Begin) -> Method:
    @wraps(send)
    def wrapper(client: Any, request: Any, **options: Any) -> Any:
        with _sending_httpx(begin, request) as call:
            return _httpx_reply(send(client, request, **options), call)

    return wrapper


def httpx_send_async(send: Method, begin: Begin) -> Method:
    @wraps(send)
    async def wrapper(client: Any, request: Any, **options: Any) -> Any:
        with _sending_httpx(begin, request) as call:
            return _httpx_reply(await send(client, request, **options), call)

    return wrapper


def requests_send(send: Method, begin: Begin) -> Method:
    @wraps(send)
    def wrapper(session: Any, request: Any, **options: Any) -> Any:
        encoding = request.headers.get("content-encoding", "")
        with _sending(begin, request.method, request.url, encoding, request.body) as call:
            response = send(session, request, **options)
        if call:
            call.answered(response.status_code, response.headers.get("content-type", ""))
            if options.get("stream", session.stream):
                _follow(response, "iter_content", lambda chunks: _copied(chunks, call))
            else:
                call.add(response.content)
        return response

    return wrapper


class _CopiedContent:
    """Stands in for the content of an aiohttp reply, whose own methods cannot be replaced."""

    def __init__(self, content: Any, call: Call) -> None:
        self._content, self._call = content, call

    def __aiter__(self) -> AsyncIterator[Any]:
        return _copied_async(aiter(self._content), self._call)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._content, name)

        async def read(*args: Any, **kwargs: Any) -> Any:
            chunk = await found(*args, **kwargs)
            self._call.add(chunk[0] if isinstance(chunk, tuple) else chunk)
            return chunk

        if name.startswith("iter_"):
            return lambda *args: _copied_async(found(*args), self._call)
        return read if name.startswith("read") and name != "read_nowait" else found


def aiohttp_request(request: Method, begin: Begin) -> Method:
    """For `request` and `post`, as a cassette replaces the method that both of them call."""

    async def observed(pending: Any, method: str, url: object, options: dict[str, Any]) -> Any:
        body = json.dumps(options["json"], default=repr) if options.get("json") else options.get("data")
        with _sending(begin, method, url, "", body) as call:
            response = await pending
        if call:
            call.answered(response.status, response.headers.get("content-type", ""))
            if isinstance(getattr(type(response), "content", None), property):
                # A cassette's reply gives its whole content anew each time.
                call.add(await response.content.read())
            else:
                response.content = _CopiedContent(response.content, call)
        return response

    @wraps(request)
    def wrapper(session: Any, *args: Any, **options: Any) -> Any:
        pending = request(session, *args, **options)
        given = dict(zip(("url", "method"), reversed(args), strict=False)) | options
        if request.__name__ == "request" and len(args) == 1:
            given = options | {"method": args[0]}
        return type(pending)(observed(pending, given.get("method", "POST"), given.get("url"), options))

    return wrapper


def botocore_call(make_call: Method, begin: Begin) -> Method:
    """Above the HTTP request, which a `Stubber` never makes."""

    @wraps(make_call)
    def wrapper(client: Any, operation: str, parameters: dict[str, Any]) -> Any:
        if operation not in _BEDROCK_ROUTES or "modelId" not in parameters:
            return make_call(client, operation, parameters)
        url = f"/model/{quote(str(parameters['modelId']), safe='')}/{_BEDROCK_ROUTES[operation]}"
        body = parameters.get("body") or _as_json({key: one for key, one in parameters.items() if key != "modelId"})
        with _sending(begin, "POST", url, "", body) as call:
            reply = make_call(client, operation, parameters)
        if call:
            _botocore_reply(reply, call)
        return reply

    return wrapper


def _botocore_reply(reply: dict[str, Any], call: Call) -> None:
    def copy(chunk: Any) -> Any:
        call.add(json.loads(_as_json(chunk)) if isinstance(chunk, dict) else chunk)
        return chunk

    call.answered(200)
    stream = reply.get("stream") or reply.get("body")
    if name := next((name for name in ("_parse_event", "read") if hasattr(stream, name)), None):
        _follow(stream, name, copy)
    elif stream is None:
        call.add(_as_json({key: one for key, one in reply.items() if key != "ResponseMetadata"}))


def _as_json(value: object) -> str:
    """As botocore sends it, with bytes in base64."""
    return json.dumps(value, default=lambda one: base64.b64encode(one).decode() if isinstance(one, bytes) else str(one))


# Each has a module, a class, the method to wrap, and its wrapper.
WRAPPED: tuple[tuple[str, str, str, Callable[[Method, Begin], Method]], ...] = (
    *((module, "Client", "send", httpx_send) for module in ("httpx", "httpx2")),
    *((module, "AsyncClient", "send", httpx_send_async) for module in ("httpx", "httpx2")),
    ("requests", "Session", "send", requests_send),
    *(("aiohttp", "ClientSession", name, aiohttp_request) for name in ("request", "post")),
    ("botocore.client", "BaseClient", "_make_api_call", botocore_call),
)
