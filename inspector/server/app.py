"""The HTTP routes of `serve`."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial

from aiohttp import web
from msgspec import Struct

from engine.errors import RequestError, TemplateLimitError
from inspector.logs.request import Request
from inspector.prompts.encoder import Encoder
from inspector.server import metrics, tenants
from inspector.server.bodies import MOST_CHOICES, ApiError, Body, ChatBody, CompletionBody, parse
from inspector.server.engine_client import EngineClient, Submission
from inspector.server.replies import ReplyWriter
from inspector.view.prompts import PromptView

LARGEST_BODY = 8 << 20
ANY_MODEL = "*"
# Tokenizing a larger body would hold up the other clients' streams.
_INLINE_BYTES = 16_000


class Offer(Struct, frozen=True):
    """What the command line chose for this server."""

    # The model names that it answers to. The first is the model's own.
    names: Sequence[str]
    # Tenants by API key.
    keys: Mapping[str, str]
    # The endpoint that the engine publishes on.
    events: str


class Api:
    def __init__(self, engine: EngineClient, encoder: Encoder, offer: Offer, warn: Callable[[str], None]) -> None:
        self._engine, self._encoder, self._offer, self._warn = engine, encoder, offer, warn
        self._started = int(time.time())

    def application(self) -> web.Application:
        app = web.Application(client_max_size=LARGEST_BODY, middlewares=[_errors])
        app.router.add_post("/v1/chat/completions", partial(self._generate, ChatBody))
        app.router.add_post("/v1/completions", partial(self._generate, CompletionBody))
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._models)
        app.router.add_get("/health", self._health)
        app.router.add_post("/reset_prefix_cache", self._reset)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/kv_event_sources", self._event_sources)
        return app

    def _tenant(self, request: web.Request) -> str | None:
        return tenants.tenant_of(self._offer.keys, request.headers.get("Authorization", ""))

    async def _models(self, request: web.Request) -> web.Response:
        self._tenant(request)
        # Clients wait on this route, and then send.
        self._engine.check_ready()
        info = self._engine.view.info
        card: dict[str, object] = {"object": "model", "created": self._started, "owned_by": "prefix-inspect"}
        card["max_model_len"] = info and info.context_length
        if name := request.match_info.get("name"):
            return web.json_response({"id": self._known(name), **card})
        cards = [{"id": name, **card} for name in self._offer.names if name != ANY_MODEL]
        return web.json_response({"object": "list", "data": cards})

    def _known(self, model: str | None) -> str:
        names = self._offer.names
        if model and model not in names and ANY_MODEL not in names:
            message = f"The model '{model[:100]}' does not exist. This server has {names[0]}; --alias adds names."
            raise ApiError(404, message, "model_not_found", "model")
        return model or names[0]

    async def _health(self, _: web.Request) -> web.Response:
        self._engine.check_ready()
        return web.json_response({"status": "ok"})

    async def _reset(self, request: web.Request) -> web.Response:
        self._tenant(request)
        self._engine.check_ready()
        self._engine.clear()
        return web.json_response({"success": True})

    async def _metrics(self, _: web.Request) -> web.Response:
        kind = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=metrics.exposition(self._engine.view), headers={"Content-Type": kind})

    async def _event_sources(self, _: web.Request) -> web.Response:
        source = {"enable_kv_cache_events": True, "publisher": "prefix-inspect", "endpoint": self._offer.events}
        return web.json_response({"0": {**source, "tokenizer": self._encoder.tokenizer.name}})

    async def _generate(self, kind: type[Body], request: web.Request) -> web.StreamResponse:
        tenant = self._tenant(request)
        self._engine.check_room(1)
        if (request.content_length or 0) > LARGEST_BODY:
            raise web.HTTPRequestEntityTooLarge(LARGEST_BODY, request.content_length or 0)
        raw = await request.read()
        body = parse(raw, kind)
        model = self._known(body.model)
        samplings = list(body.samplings())
        prompts = self._tokens(body) if len(raw) < _INLINE_BYTES else await asyncio.to_thread(self._tokens, body)
        for text in self._encoder.notes.take_new():
            self._warn(text)
        salt = tenants.partition(tenant, body.cache_salt)
        submission = self._engine.submit([(tokens, sampling) for tokens in prompts for sampling in samplings], salt)
        try:
            writer = ReplyWriter(body, model)
            if body.stream:
                return await self._stream(request, submission, writer)
            return web.json_response(writer.whole(await self._until(submission, lambda prompt: not prompt.active)))
        finally:
            # Also when the client hangs up, which cancels this handler.
            self._engine.release(submission)

    def _tokens(self, body: Body) -> list[Sequence[int]]:
        prompts = body.prompts()
        if len(prompts) * (body.n or 1) > MOST_CHOICES:
            raise ApiError(400, f"One request can ask for at most {MOST_CHOICES} replies.")
        encoded = [self._encoder.encode(Request(prompt)) for prompt in prompts]
        context = self._engine.view.info.context_length if self._engine.view.info else 0
        if (longest := max(prompt.num_tokens for prompt in encoded)) > context:
            message = f"The prompt has {longest:,} tokens, past the model's context of {context:,}. Shorten it."
            raise ApiError(400, message, "context_length_exceeded")
        return [prompt.ids for prompt in encoded]

    async def _until(self, submission: Submission, reached: Callable[[PromptView], bool]) -> list[PromptView]:
        """Waits for a change, and then until `reached` is true of each of its prompts."""
        while True:
            await submission.changed.wait()
            submission.changed.clear()
            prompts = list(filter(None, submission.prompts.values()))
            for prompt in prompts:
                if prompt.status in ("refused", "error", "lost", "cancelled"):
                    message = prompt.message or self._engine.view.failure or "The engine lost this request."
                    raise ApiError(400 if prompt.status == "refused" else 500, message)
            if len(prompts) == len(submission.prompts) and all(map(reached, prompts)):
                return prompts

    async def _stream(self, request: web.Request, submission: Submission, writer: ReplyWriter) -> web.StreamResponse:
        # Wait until they are queued: a refusal comes then, and must be sent as the HTTP status.
        prompts = await self._until(submission, lambda _: True)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        await response.prepare(request)
        try:
            while True:
                for chunk in writer.chunks(prompts):
                    await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
                if not any(prompt.active for prompt in prompts):
                    break
                prompts = await self._until(submission, lambda _: True)
        except ApiError as error:
            await response.write(f"data: {json.dumps(error.body())}\n\n".encode())
        await response.write_eof(b"data: [DONE]\n\n")
        return response


@web.middleware
async def _errors(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as raised:
        error = raised
    except RequestError as raised:
        error = ApiError(400, str(raised))
    except TemplateLimitError as raised:
        # The template passed its trials at the start, so this request is the cause, and must not stop the others.
        error = ApiError(400, str(raised), "template_limit")
    except web.HTTPRequestEntityTooLarge:
        error = ApiError(413, f"The request body is larger than {LARGEST_BODY >> 20} MiB.", "request_too_large")
    except web.HTTPException as raised:
        error = ApiError(raised.status, f"{raised.reason}: {request.method} {request.path[:100]}")
    except (ConnectionError, web.RequestPayloadError):
        error = ApiError(400, "The request broke off.")
    headers = {"Retry-After": "1"} if error.status in (429, 503) else {}
    return web.json_response(error.body(), status=error.status, headers=headers)
