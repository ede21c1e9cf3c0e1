"""Requests as JSON Lines that read back as the same requests."""

import json
from typing import Any

import msgspec

from engine.text.chat import Chat, Message
from inspector.logs.request import CACHE_CLEARED, LOGGED_AT, PROXY_LOG, Hashes, Missing, Reply, Request, Text, Tokens
from inspector.logs.times import date_of


def record(request: Request) -> dict[str, Any]:
    """A chat of any format becomes an OpenAI chat body. The server's counts are left out: they are of another log."""
    date, time = date_of(request), request.time
    if time is not None and isinstance(request.prompt, Hashes):
        # As a hash trace is read.
        time = round(time * 1000, 6)
    fields: dict[str, Any] = {
        "model": request.model,
        **_prompt(request),
        **request.sampling,
        **msgspec.to_builtins(request.slot_options or {}),
        **msgspec.to_builtins(request.cache_options or {}),
        **(msgspec.to_builtins(request.tier) if request.tier else {}),
        "cache_salt": request.salt,
        CACHE_CLEARED: request.after_clear or None,
        "lora_name": request.adapter,
        "user": request.user,
        "session_id": request.session,
        "timestamp": date.isoformat() if date else time,
    }
    if request.server_ids:
        fields["prompt_token_ids"] = list(request.server_ids.ids)
    return {key: value for key, value in (fields | reply(request)).items() if value is not None}


def reply(request: Request) -> dict[str, Any]:
    """The fields that are known only once a request has ended."""
    fields: dict[str, Any] = {}
    if request.duration is not None:
        fields["duration_ms"] = round(request.duration * 1000, 3)
    if request.ttft is not None:
        fields["ttft_ms"] = round(request.ttft * 1000, 3)
    if request.proxied:
        fields[PROXY_LOG] = 1
    if request.output is None and request.output_length is not None:
        fields["output_length"] = request.output_length
    match request.output:
        case Tokens(ids):
            fields["output_token_ids"] = list(ids)
        case Reply(message, cut_off):
            choice = {"message": _message(message), "finish_reason": "length" if cut_off else "stop"}
            fields["response"] = {"choices": [choice]}
    return fields


def line(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _prompt(request: Request) -> dict[str, Any]:
    match request.prompt:
        case Text(text, special):
            return {"prompt": text, "add_special_tokens": None if special else False}
        case Tokens(ids):
            return {"prompt_token_ids": list(ids)}
        case Hashes(ids, length):
            return {"hash_ids": ids, "input_length": length}
        case Missing():
            return {"prompt": ""}
        case Chat() as chat:
            # Said outright where a last assistant message would make it read as a transcript.
            explicit = not chat.add_generation_prompt or chat.messages[-1].get("role") == "assistant"
            return {
                "messages": list(map(_message, chat.messages)),
                "tools": list(chat.tools) or None,
                "chat_template_kwargs": chat.template_kwargs or None,
                "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message
                if explicit
                else None,
                "continue_final_message": chat.continue_final_message or None,
            }


def _message(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != LOGGED_AT}
