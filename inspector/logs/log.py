"""A log as it was read: its requests, and what became of the rest."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

from msgspec import Struct, field
from msgspec.structs import replace

from engine.errors import UserError
from inspector.logs.profile import LogProfile
from inspector.logs.request import Missing, Request, Skipped, overlap
from inspector.logs.server_facts import ServerFacts
from inspector.logs.sharing import Sharing
from inspector.logs.store import StoredRequests
from inspector.logs.times import in_time_order


class Input(Struct, frozen=True):
    """What a file was taken for."""

    file: str
    # Requests by format name.
    formats: Mapping[str, int]
    # What it holds that reached no model's cache, such as failed calls, by a noun.
    passed_over: Mapping[str, int] = field(default_factory=dict)
    # The provider's count of all its prompt tokens, where it has none for each request.
    reported_prompt_tokens: int = 0


class Log(Struct, frozen=True, dict=True):
    # In the order they replay. They may be on disk, where going through them all is slow.
    requests: Sequence[Request]
    skipped: list[Skipped]
    inputs: list[Input] = field(default_factory=list)
    by_time: bool = False
    # The tokens that one id of a hash trace stands for.
    trace_block_size: int | None = None
    # Those whose prompt is `Missing`.
    promptless: Sequence[Request] = field(default_factory=list)
    # Bad records beyond those in `skipped`.
    unlisted: int = 0
    # The files of a folder or pattern that are no logs.
    other_files: list[str] = field(default_factory=list)
    # For a log in which no prompt was found, a `--field` that finds them.
    field_hint: str | None = None
    # From a proxy log: what its server said of itself, and what of that cannot be used.
    server: ServerFacts | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def num_skipped(self) -> int:
        return len(self.skipped) + self.unlisted

    @cached_property
    def representatives(self) -> LogProfile:
        """One request of each kind, which answers most questions about all of them."""
        return self.requests.profile if isinstance(self.requests, StoredRequests) else LogProfile.of(self.requests)

    @cached_property
    def promptless_representatives(self) -> LogProfile:
        return LogProfile.of(self.promptless)

    def all_requests(self) -> Iterator[Request]:
        """With a prompt or without, in order of time."""
        return iter(in_time_order(sorted([*self.requests, *self.promptless], key=lambda request: request.index)))

    def changed(self, change: Callable[[Request], Request]) -> "Log":
        """With `change` made to each request that has a prompt. One that loses its prompt moves to `promptless`.

        `change` must depend only on `profile_key`, and return the request itself if it has nothing to change.
        """
        if all(change(request) is request for request in self.representatives):
            return self
        changed = list(map(change, self.in_memory().requests))
        moved = [request for request in changed if isinstance(request.prompt, Missing)]
        return replace(
            self,
            requests=[request for request in changed if not isinstance(request.prompt, Missing)],
            promptless=sorted([*self.promptless, *moved], key=lambda request: request.index),
        )

    @cached_property
    def overlaps(self) -> bool:
        return any(request.duration is not None for request in self.representatives) and overlap(self.requests)

    def in_memory(self) -> "Log":
        if not isinstance(self.requests, StoredRequests):
            return self
        return replace(self, requests=[one for _, some in self.requests.opened(Sharing()) for one in some])

    def check_has_prompts(self, consequence: str) -> None:
        if not self.requests:
            raise UserError(f"The log holds no prompts. {consequence}")

    def indexes(self) -> list[int]:
        """Also of the skipped requests that have one."""
        skipped = [skip.index for skip in self.skipped if skip.index is not None]
        stored = self.requests.indexes if isinstance(self.requests, StoredRequests) else None
        return [*(stored or (r.index for r in self.requests)), *(r.index for r in self.promptless), *skipped]
