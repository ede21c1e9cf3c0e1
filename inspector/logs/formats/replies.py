"""What a model answered, from any provider's reply."""

import contextlib
import re
from collections.abc import Iterator

from engine.errors import RequestError
from inspector.logs.fields import Fields, at_path, fields, first, mapping, objects, tokens, unquoted
from inspector.logs.formats import anthropic, converse, frameworks, responses, streamed
from inspector.logs.formats.content import chat_message
from inspector.logs.request import Reply, Tokens

_STREAM = re.compile(r"\s*(data|event):|: ?\w[^\n]*\s+data:")
_LENGTH_LIMIT = ("length", "max_tokens")


def whole(logged: object) -> object:
    """A streamed reply is a list of chunks, or their text: server-sent events, or Ollama's lines of JSON."""
    chunks = logged = unquoted(logged)
    if isinstance(logged, str) and (_STREAM.match(logged) or (logged.startswith("{") and '"done":' in logged)):
        chunks = streamed.events_in(logged)
    with contextlib.suppress(ValueError):
        return (streamed.assemble(chunks) if isinstance(chunks, list | Iterator) else None) or logged
    return logged


def output_of(reply: Fields, response: Fields, logged: object) -> Reply | Tokens | None:
    """`reply` is `response` with the record's own fields. Raises RequestError for an unknown shape."""
    choice = fields(at_path(first(reply, "choices", "candidates"), "[0]") or {}, "choices[0]")
    if ids := choice.get("token_ids") or first(reply, "output_token_ids", "output_ids"):
        return tokens(ids, "output_token_ids")
    reason = first(choice, "finish_reason") or first(reply, "finish_reason", "stop_reason", "done_reason")
    cut_off = reply.get("broke_off") is not None or str(reason).lower() in _LENGTH_LIMIT
    messages = (first(choice, "message", "content"), response.get("message"), response.get("content"))
    if message := next((message for message in messages if isinstance(message, dict)), None):
        turns = frameworks.plain_messages([{"role": "assistant", **message}])
        return Reply(chat_message(fields(turns[-1], "message"), "message", set()), cut_off)
    if isinstance(reply.get("output"), list) and (items := objects(reply["output"], "output")):
        return Reply(responses.convert(items, "output", set())[0], reply.get("status") == "incomplete", tuple(items))
    if "stop_type" in response and isinstance(response.get("content"), str):
        # llama-server's own /completion route.
        return Reply({"role": "assistant", "content": response["content"]}, response["stop_type"] == "limit")
    if isinstance(response.get("output"), dict) and (of_converse := mapping(response["output"].get("message"))):
        response = {"content": converse.blocks(of_converse.get("content"), "output.message.content")}
    if "content" in response:
        turns = anthropic.convert({**response, "role": "assistant"}, "content", set())
        return Reply(turns[-1], cut_off)
    texts = [choice.get("text"), *map(response.get, ("text", "response", "generation"))]
    texts += [reply.get("output"), reply.get("completion"), logged]
    text = next((text for text in texts if isinstance(text, str)), None)
    if isinstance(logged, list) or (text is not None and text is logged and _STREAM.match(text)):
        raise RequestError("streamed")
    return None if text is None else Reply({"role": "assistant", "content": text}, cut_off)
