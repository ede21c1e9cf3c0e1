"""Routers: which replica each request goes to."""

from collections.abc import Callable, Hashable, Sequence

from msgspec import Struct

from engine.cache.keys import KeyChain
from engine.text.chat import Chat, content_text
from inspector.prompts.tokenized import TokenizedRequest

# A prefix-aware router passes over a replica that has had this much more than its share of requests.
_IMBALANCE = 1.25
_GRACE = 4


class Job(Struct, frozen=True):
    """A prompt, ready to replay any number of times."""

    prompt: TokenizedRequest
    # Its prompt and output.
    chain: KeyChain
    total_tokens: int
    # The first request of its conversation.
    conversation: int


def _round_robin(jobs: Sequence[Job], replicas: int) -> list[int]:
    return [at % replicas for at in range(len(jobs))]


def _session(job: Job) -> Hashable:
    request = job.prompt.request
    if request.session or request.user:
        return request.session or request.user
    if isinstance(request.prompt, Chat):
        asked = (message for message in request.prompt.messages if message.get("role") == "user")
        return next(((request.salt, content_text(message["content"])) for message in asked), job.conversation)
    return job.conversation


def _sticky(jobs: Sequence[Job], replicas: int) -> list[int]:
    homes: dict[Hashable, int] = {}
    return [homes.setdefault(_session(job), len(homes) % replicas) for job in jobs]


def _prefix(jobs: Sequence[Job], replicas: int) -> list[int]:
    """Like real ones, it remembers what it sent where, and does not know what has been evicted."""
    sent: dict[bytes, int] = {}
    loads = [0] * replicas
    routes = []
    for done, job in enumerate(jobs):
        best = sum(1 << replica for replica, load in enumerate(loads) if load <= done / replicas * _IMBALANCE + _GRACE)
        for key in job.chain.keys:
            if not (having := best & sent.get(key, 0)):
                break
            best = having
        replica = min((replica for replica in range(replicas) if best >> replica & 1), key=loads.__getitem__)
        loads[replica] += 1
        routes.append(replica)
        for key in job.chain.keys:
            sent[key] = sent.get(key, 0) | 1 << replica
    return routes


ROUTERS: dict[str, Callable[[Sequence[Job], int], list[int]]] = {
    "round-robin": _round_robin,
    "sticky": _sticky,
    "prefix": _prefix,
}
