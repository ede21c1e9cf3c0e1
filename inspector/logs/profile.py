"""What is known of a log's requests without reading them again."""

import math
from array import array
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import repeat

from engine.text.chat import Chat
from inspector.logs.request import Hashes, Request


def profile_key(request: Request) -> Hashable:
    """Everything by which a choice is made for a whole log, such as its cache or its template."""
    prompt = request.prompt
    return (
        type(prompt),
        isinstance(prompt, Chat) and (bool(prompt.tools), any(map(dict.get, prompt.messages, repeat("tool_calls")))),
        request.model,
        request.adapter,
        request.provider,
        request.caveats,
        request.served_by,
        request.server,
        request.proxied,
        request.omits_zero,
        not request.salt,
        not request.server_ids,
        not request.reported_prompt_tokens,
        request.reported_cached_tokens is None,
        not (request.reported_cached_tokens or request.reported_written_tokens),
        request.hosted is not None and request.hosted.asks_for_caching,
        request.with_header is None,
        request.time is None,
        request.duration is None,
        request.group is None,
        request.replica,
        request.custom_id is None,
        request.output is None and request.output_length is None,
    )


def id_hash(call_id: tuple[str, str]) -> int:
    """Unlike `hash`, it is the same in every process."""
    return int.from_bytes(blake2b(ascii(call_id).encode(), digest_size=8).digest())


@dataclass(slots=True)
class LogProfile:
    # By `profile_key`, the first request and how many there are.
    firsts: dict[Hashable, Request] = field(default_factory=dict)
    counts: Counter[Hashable] = field(default_factory=Counter)
    # Of each request. NaN where it has none.
    times: "array[float]" = field(default_factory=lambda: array("d"))
    # Of a hash trace: how many requests there are, by their number of ids and of tokens.
    shapes: Counter[tuple[int, int]] = field(default_factory=Counter)
    # The `id_hash` of each call that has an id.
    call_ids: "array[int]" = field(default_factory=lambda: array("Q"))
    # The distinct hits that a server of the user's own reported. They are multiples of its block size.
    reported_hits: set[int] = field(default_factory=set)

    @staticmethod
    def of(requests: Iterable[Request]) -> "LogProfile":
        profile = LogProfile()
        for request in requests:
            profile.firsts.setdefault(kind := profile_key(request), request)
            profile.counts[kind] += 1
            profile.times.append(math.nan if request.time is None else request.time)
            if request.call_id:
                profile.call_ids.append(id_hash(request.call_id))
            # A hit on all but the last token need not end at a block's edge.
            hit = request.reported_cached_tokens
            if hit and not request.provider and hit + 1 != request.reported_prompt_tokens:
                profile.reported_hits.add(hit)
            if isinstance(request.prompt, Hashes):
                profile.shapes[len(request.prompt.ids), request.prompt.num_tokens] += 1
        return profile

    def absorb(self, later: "LogProfile") -> None:
        for kind, request in later.firsts.items():
            self.firsts.setdefault(kind, request)
        self.counts.update(later.counts)
        self.shapes.update(later.shapes)
        self.times += later.times
        self.call_ids += later.call_ids
        self.reported_hits |= later.reported_hits

    def __iter__(self) -> Iterator[Request]:
        """One request of each kind."""
        return iter(self.firsts.values())

    def counted(self) -> Iterator[tuple[Request, int]]:
        return ((request, self.counts[kind]) for kind, request in self.firsts.items())
