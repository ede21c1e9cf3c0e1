"""Saves prompts as a log that `analyze` reads."""

from collections.abc import Sequence

from msgspec.structs import replace

from engine.errors import UserError
from inspector.logs.request import Request, Tokens
from inspector.logs.writer import line
from inspector.patching.records import plain, provider_in
from inspector.predict.protocol import CacheSetup
from inspector.runtime import private_file
from inspector.view.prompts import PromptView


def export(prompts: Sequence[PromptView], name: str, setup: CacheSetup) -> int:
    """Writes them in the order they were sent, to a new file that only its owner can read. Returns how many."""
    in_order = sorted(prompts, key=lambda prompt: prompt.number)
    requests = [_request(prompt) for prompt in in_order if prompt.request or prompt.num_tokens]
    times = [request.time for request in requests if request.time is not None]
    if len(times) < len(requests) or times != sorted(times):
        # `analyze` would replay them by their logged times, and not as they ran here.
        requests = [replace(request, time=None) for request in requests]
    try:
        with private_file.create(name) as out:
            out.writelines(line(plain(request, provider_in(setup, request)).record) for request in requests)
    except OSError as error:
        raise UserError(f"Cannot write {name}: {error.strerror}.") from error
    return len(requests)


def _request(prompt: PromptView) -> Request:
    return prompt.request or Request(Tokens(tuple(prompt.token_ids)), salt=prompt.salt, adapter=prompt.queued.namespace)
