"""Saves prompts as a log, on which `analyze` finds what the dashboard shows."""

import dataclasses
import shlex
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from msgspec.structs import replace

from engine.cache.kinds import VLLM
from engine.errors import UserError
from inspector.config.settings import DEFAULTS, LOG, under
from inspector.logs.request import Request, Tokens
from inspector.logs.writer import line
from inspector.patching.records import plain, provider_in
from inspector.predict.blocks.deployment import Deployment
from inspector.prompts.templates import BUILT_IN
from inspector.runtime import private_file
from inspector.runtime.wording import count
from inspector.view.prompts import PromptView
from inspector.view.source import ENGINE
from inspector.view.watched_cache import WatchedCache


def export(prompts: Sequence[PromptView], name: str, watched: WatchedCache) -> str:
    """Writes them in the order they were sent, to a new file that only its owner can read. Returns what to say."""
    in_order, on_engine = sorted(prompts, key=lambda prompt: prompt.number), watched.timeline.live.source == ENGINE
    requests = [_request(prompt, on_engine) for prompt in in_order if prompt.request or prompt.num_tokens]
    if requests and requests[0].time is not None:
        # `analyze` replays them by their times, and one that was typed has none, or has that of its original.
        times = accumulate((request.time or 0 for request in requests), max)
        requests = [replace(request, time=time) for request, time in zip(requests, times, strict=True)]
    try:
        with private_file.create(name) as out:
            out.writelines(line(plain(request, provider_in(watched.setup, request)).record) for request in requests)
    except OSError as error:
        raise UserError(f"Cannot write {name}: {error.strerror}.") from error
    command = shlex.join(["prefix-inspect", "analyze", name, *_options(watched, requests)])
    return f"Saved {count(len(requests), 'prompt')}. Run: {command}"


def _request(prompt: PromptView, on_engine: bool) -> Request:
    ids = Tokens(tuple(prompt.token_ids))
    request = prompt.request or Request(ids, salt=prompt.salt, adapter=prompt.queued.namespace)
    if not on_engine:
        return request
    # The replies took up blocks, and the requests that overlapped held theirs.
    duration = None if prompt.ended is None else prompt.ended - prompt.time
    return replace(request, time=prompt.time, duration=duration, output=Tokens(prompt.output_ids))


def _options(watched: WatchedCache, requests: Sequence[Request]) -> list[str]:
    """The user's own, but for those on how to read the log; and what was chosen for them, such as the pool's size."""
    options: dict[str, Any] = {name: DEFAULTS[name] for name in under(LOG)}
    options["model"], setup = watched.encoder.options.model, watched.setup
    if isinstance(setup, Deployment):
        cache = setup.cache
        options["cache"] = watched.settings.cache if cache.kind == VLLM else cache.kind.name
        if not cache.slots:
            options |= {"num_blocks": cache.num_blocks, "cache_memory": None, "block_size": cache.block_size}
        if cache.is_hybrid:
            options["kv_groups"] = ",".join(map(str, cache.groups))
        has_tools = any(getattr(request.prompt, "tools", ()) for request in requests)
        if watched.decodes and watched.encoder.templates.uses_fallback_template and not has_tools:
            # Prompts with tools chose the template, and none of them is in the file.
            options["chat_template"] = str(BUILT_IN)
    return list(dataclasses.replace(watched.settings, **options).as_options())
