"""Bodies for Ollama's own routes, `/api/chat` and `/api/generate`."""

from msgspec.structs import replace

from inspector.logs.fields import Fields, objects
from inspector.logs.formats import openai_chat, plain
from inspector.logs.formats.content import text_part
from inspector.logs.request import Caveat, Request

_OLLAMA_TEMPLATE = Caveat("Ollama renders a chat with a template of its own, and has a cache of its own.")
_CONTEXT = Caveat("`context` holds earlier turns as token ids, which are not read.", partial=True)


def matches(record: Fields) -> bool:
    has_options = isinstance(record.get("options"), dict) and "stream" in record
    is_ollama = has_options or "keep_alive" in record or "think" in record or "prompt_eval_count" in record
    is_ollama |= isinstance(context := record.get("context"), list) and bool(context) and isinstance(context[0], int)
    return is_ollama and "model" in record and ("messages" in record or "prompt" in record)


def read(record: Fields) -> list[Request]:
    if record.get("raw") is True or not (record.get("messages") or record.get("prompt")):
        return plain.read({"prompt": record.get("prompt", "")})
    question = [{"role": "user", "content": record.get("prompt"), "images": record.get("images")}]
    body = {**record, "messages": list(map(_with_images, objects(record.get("messages") or question, "messages")))}
    if isinstance(think := record.get("think"), bool):
        body["chat_template_kwargs"] = {"enable_thinking": think}
    elif think:
        body["reasoning_effort"] = think
    [request] = openai_chat.read(body)
    caveats = (_OLLAMA_TEMPLATE, _CONTEXT) if record.get("context") else (_OLLAMA_TEMPLATE,)
    return [replace(request, caveats=request.caveats + caveats)]


def _with_images(message: Fields) -> Fields:
    if not isinstance(images := message.get("images"), list) or not images:
        return message
    parts = [{"type": "image", "source": image} for image in images]
    return {**message, "content": [*parts, text_part(message.get("content", ""))]}
