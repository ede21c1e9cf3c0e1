"""Tells a reply that came from a server of the user's own, and what it shows of that server."""

import re

from inspector.logs.fields import Fields, at_path, mapping
from inspector.logs.server_facts import ServerFacts

LLAMA_SERVER, SGLANG, VLLM = ServerFacts("llama.cpp"), ServerFacts("radix"), ServerFacts("vllm")
OTHER = ServerFacts()
# vLLM writes these even where they are null.
_VLLM_KEYS = ("prompt_token_ids", "prompt_logprobs", "kv_transfer_params")
_VLLM_RELEASE = re.compile(r"vllm-(\d{1,4})\.(\d{1,4})")


def server_of(reply: Fields, logged: object) -> ServerFacts | None:
    """`logged` is the reply as it stands in the log, with its nulls. A block size is that release's default."""
    if not mapping(reply.get("timings")).keys().isdisjoint(("cache_n", "prompt_n")):
        return LLAMA_SERVER
    choice = at_path(reply.get("choices"), "[0]")
    if "meta_info" in reply or (isinstance(choice, dict) and "matched_stop" in choice):
        return SGLANG
    if found := _VLLM_RELEASE.match(str(reply.get("system_fingerprint"))):
        release = int(found[1]), int(found[2])
        return ServerFacts("vllm" if release >= (0, 24) else "vllm-0.23", block_size=64 if release >= (0, 34) else 16)
    # vLLM's Anthropic route keeps the id of the chat reply that it converts.
    is_converted = reply.get("type") == "message" and str(reply.get("id")).startswith("chatcmpl")
    if is_converted or (isinstance(logged, dict) and not logged.keys().isdisjoint(_VLLM_KEYS)):
        return VLLM
    # Ollama's own routes, and its OpenAI ones.
    return OTHER if "prompt_eval_count" in reply or reply.get("system_fingerprint") == "fp_ollama" else None
