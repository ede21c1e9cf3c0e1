"""A log as it was read: its requests, and what became of the rest."""

import heapq
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from operator import itemgetter

from msgspec import Struct, field
from msgspec.structs import replace

from engine.errors import UserError
from inspector.logs.envelopes.call import PassedOver
from inspector.logs.formats import own_server
from inspector.logs.originals import LogFile
from inspector.logs.profile import LogProfile
from inspector.logs.request import Missing, Request, Skipped, overlap
from inspector.logs.server_facts import ServerFacts
from inspector.logs.since import Since
from inspector.logs.store import StoredRequests
from inspector.logs.times import noted_if_untimed, time_ranks
from inspector.runtime.spool import Spool, is_sorted

_SERVER_OF_FORMAT = {"vllm-log": own_server.VLLM, "sglang-log": own_server.SGLANG, "ollama": own_server.OTHER}


class Input(Struct, frozen=True):
    """What a file was taken for."""

    file: str
    # Requests by format name.
    formats: Mapping[str, int]
    # What it holds that reached no model's cache, such as failed calls, by a noun.
    passed_over: Mapping[str, int] = field(default_factory=dict)
    # The provider's count of all its prompt tokens, where it has none for each request.
    reported_prompt_tokens: int = 0

    def without(self, number: int, why: PassedOver) -> "Input":
        """This many of its requests were left out after it was read."""
        if not number:
            return self
        formats = Counter(self.formats) - Counter({next(iter(self.formats)): number})
        passed_over = Counter(self.passed_over) + Counter({why.value: number})
        return replace(self, formats=dict(formats), passed_over=dict(passed_over))


class Log(Struct, frozen=True, dict=True):
    # In the order they replay. They may be on disk, where going through them all is slow.
    requests: Sequence[Request]
    skipped: list[Skipped]
    inputs: list[Input] = field(default_factory=list)
    by_time: bool = False
    # The tokens that one id of a hash trace stands for.
    trace_block_size: int | None = None
    # The requests whose prompt is `Missing`, in order of time. They may be on disk too.
    promptless: Sequence[Request] = field(default_factory=list)
    # Bad records beyond those in `skipped`.
    unlisted: int = 0
    # The files of a folder or pattern that are no logs.
    other_files: list[str] = field(default_factory=list)
    # For a log in which no prompt was found, a `--field` that finds them.
    field_hint: str | None = None
    # From a proxy log: what its latest server said of itself.
    server: ServerFacts | None = None
    warnings: list[str] = field(default_factory=list)
    # To read its records again.
    files: list[LogFile] = field(default_factory=list)
    since: Since | None = None
    # Whether `agent:` stood for any of its files.
    is_of_agents: bool = False

    @property
    def num_skipped(self) -> int:
        return len(self.skipped) + self.unlisted

    def passed_over(self, what: PassedOver) -> int:
        return sum(given.passed_over.get(what, 0) for given in self.inputs)

    @cached_property
    def own_server(self) -> ServerFacts | None:
        """What most of its replies, or its format, show of a server of the user's own. None if they show none."""
        votes = Counter[ServerFacts]()
        for request, number in (*self.representatives.counted(), *self.promptless_representatives.counted()):
            if request.served_by:
                votes[request.served_by] += number
        formats = (_SERVER_OF_FORMAT.get(name) for given in self.inputs for name in given.formats)
        return votes.most_common(1)[0][0] if votes else next(filter(None, formats), None)

    @cached_property
    def replica_names(self) -> tuple[str, ...]:
        """In the order of their first requests. Empty unless it shows several."""
        names = tuple(dict.fromkeys(request.replica for request in self.representatives if request.replica is not None))
        return names if len(names) > 1 else ()

    @cached_property
    def representatives(self) -> LogProfile:
        """One request of each kind, which answers most questions about all of them."""
        return _profile(self.requests)

    @cached_property
    def promptless_representatives(self) -> LogProfile:
        return _profile(self.promptless)

    def all_requests(self) -> Iterator[Request]:
        """With a prompt or without, in order of time."""
        merged = _merged_by_time(self.requests, self.promptless)
        has_times = any(r.time is not None for r in (*self.representatives, *self.promptless_representatives))
        return map(noted_if_untimed, merged) if has_times else merged

    def changed(self, change: Callable[[Request], Request]) -> "Log":
        """With `change` made to each request that has a prompt. One that loses its prompt moves to `promptless`.

        `change` must depend only on `profile_key`, and return the request itself if it has nothing to change.
        """
        if all(change(request) is request for request in self.representatives):
            return self
        collect: Callable[[Iterable[Request]], Sequence[Request]]
        collect = self.requests.replaced_by if isinstance(self.requests, StoredRequests) else list
        moved = Spool[Request]()

        def kept() -> Iterator[Request]:
            for request in map(change, self.requests):
                if isinstance(request.prompt, Missing):
                    moved.append(request)
                else:
                    yield request

        requests = collect(kept())
        promptless = collect(_merged_by_time(self.promptless, moved)) if moved else self.promptless
        return replace(self, requests=requests, promptless=promptless)

    @cached_property
    def overlaps(self) -> bool:
        return any(request.duration is not None for request in self.representatives) and overlap(self.requests)

    def in_memory(self) -> "Log":
        requests, promptless = self.requests, self.promptless
        if isinstance(requests, StoredRequests):
            requests = [request for _, some in requests.opened() for request in some]
        elif not isinstance(promptless, StoredRequests):
            return self
        return replace(self, requests=requests, promptless=list(promptless))

    def check_has_prompts(self, consequence: str) -> None:
        if not self.requests:
            raise UserError(f"The log holds no prompts. {consequence}")

    def indexes(self) -> list[int]:
        """Also of the skipped requests that have one."""
        skipped = [skip.index for skip in self.skipped if skip.index is not None]
        return [*_indexes(self.requests), *_indexes(self.promptless), *skipped]


def _profile(requests: Sequence[Request]) -> LogProfile:
    return requests.profile if isinstance(requests, StoredRequests) else LogProfile.of(requests)


def _indexes(requests: Sequence[Request]) -> "array[int]":
    return requests.indexes if isinstance(requests, StoredRequests) else array("q", (r.index for r in requests))


def _merged_by_time(first: Sequence[Request], second: Sequence[Request]) -> Iterator[Request]:
    ranks = time_ranks(_indexes(first) + _indexes(second), _profile(first).times + _profile(second).times)
    streams = _ranked(first, ranks[: len(first)]), _ranked(second, ranks[len(first) :])
    return map(itemgetter(1), heapq.merge(*streams, key=itemgetter(0)))


def _ranked(requests: Sequence[Request], ranks: "array[int]") -> Iterable[tuple[int, Request]]:
    """Each with its rank, lowest first. They are in that order already, unless times are equal or absent."""
    if is_sorted(ranks):
        return zip(ranks, requests, strict=True)
    if isinstance(requests, Spool):
        return zip(sorted(ranks), requests.sorted_by(ranks), strict=True)
    return sorted(zip(ranks, requests, strict=True), key=itemgetter(0))
