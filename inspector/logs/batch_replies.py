"""Joins the lines of a batch's output file, which have no prompts, to those of its input file."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator

from msgspec.structs import replace

from inspector.logs.request import Caveat, Request
from inspector.logs.store import StoredRequests

_OF_THE_REPLY = (
    *("output", "output_length", "call_id", "time", "provider", "served_by", "tier", "extra_passes", "server_ids"),
    *("reported_prompt_tokens", "reported_cached_tokens", "reported_written_tokens", "reported_long_tokens"),
)
_PAIRED_IN_ORDER = Caveat(
    "Several batches have the same custom_id, so requests and replies are paired in the order of their files.",
    estimate=False,
)


def with_batch_replies(requests: StoredRequests, promptless: StoredRequests) -> tuple[StoredRequests, StoredRequests]:
    if not all(any(request.custom_id for request in store.profile) for store in (requests, promptless)):
        return requests, promptless
    replies, joined = defaultdict[str, deque[Request]](deque), set[int]()
    for reply in promptless:
        if reply.custom_id and reply.reported_prompt_tokens:
            replies[reply.custom_id].append(reply)
    uses = Counter(request.custom_id for request in requests) | Counter({k: len(v) for k, v in replies.items()})

    def answered() -> Iterator[Request]:
        for request in requests:
            if request.reported_prompt_tokens or not (waiting := replies.get(request.custom_id or "")):
                yield request
                continue
            joined.add((reply := waiting.popleft()).index)
            known = {name: value for name in _OF_THE_REPLY if (value := getattr(reply, name)) is not None}
            caveats = (*request.caveats, _PAIRED_IN_ORDER) if uses[request.custom_id] > 1 else request.caveats
            yield replace(request, **known, caveats=caveats)

    whole = requests.replaced_by(answered())
    return whole, promptless.replaced_by(reply for reply in promptless if reply.index not in joined)
