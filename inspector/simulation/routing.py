"""Routers: which replica each request goes to. Each sees one request at a time."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import cycle

from msgspec.structs import replace

from engine.text.chat import Chat, content_text
from inspector.prompts.prefix_index import PrefixIndex
from inspector.simulation.jobs import Job

# A prefix-aware router passes over a replica that has had this much more than its share of requests.
_IMBALANCE = 1.25
_GRACE = 4

Routed = Iterator[tuple[Job, int]]


def with_conversations(jobs: Iterable[Job]) -> Iterator[Job]:
    """A prompt that goes on from an earlier one is of the same conversation."""
    index, seen = PrefixIndex(), list[Job]()
    for job in jobs:
        prompt = job.prompt
        shared, nearest = index.add(prompt.id_space, len(seen), prompt.ids + prompt.output_ids)
        continued = seen[nearest] if nearest is not None and seen[nearest].prompt.is_continued_by(shared) else None
        seen.append(replace(job, conversation=continued.conversation if continued else prompt.index))
        yield seen[-1]


def _round_robin(jobs: Iterable[Job], replicas: int) -> Routed:
    return zip(jobs, cycle(range(replicas)))


def _session(job: Job) -> Hashable:
    request = job.prompt.request
    if request.session or request.user:
        return request.session or request.user
    if isinstance(request.prompt, Chat):
        asked = (message for message in request.prompt.messages if message.get("role") == "user")
        return next(((request.salt, content_text(message["content"])) for message in asked), job.conversation)
    return job.conversation


def _sticky(jobs: Iterable[Job], replicas: int) -> Routed:
    homes: dict[Hashable, int] = {}
    return ((job, homes.setdefault(_session(job), len(homes) % replicas)) for job in jobs)


def _prefix(jobs: Iterable[Job], replicas: int) -> Routed:
    """Like real ones, it remembers what it sent where, and does not know what has been evicted."""
    # For each key, a bit for each replica that it went to.
    sent: dict[bytes, int] = {}
    loads = [0] * replicas
    for done, job in enumerate(jobs):
        best = sum(1 << replica for replica, load in enumerate(loads) if load <= done / replicas * _IMBALANCE + _GRACE)
        for key in job.chain.keys:
            if not (having := best & sent.get(key, 0)):
                break
            best = having
        replica = min((replica for replica in range(replicas) if best >> replica & 1), key=loads.__getitem__)
        loads[replica] += 1
        for key in job.chain.keys:
            sent[key] = sent.get(key, 0) | 1 << replica
        yield job, replica


ROUTERS: dict[str, Callable[[Iterable[Job], int], Routed]] = {
    "round-robin": _round_robin,
    "sticky": _sticky,
    "prefix": _prefix,
}
