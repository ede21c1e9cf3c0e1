"""The only what-if: the same requests again, with other prompts, other options or another cache."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from cachebox import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from inspector.analysis.budget import Budget
from inspector.analysis.fixes import Applied, Fixes, apply_fixes, by_applications
from inspector.analysis.history import History
from inspector.diagnosis.diagnoser import Diagnoser
from inspector.diagnosis.memory import FOR_A_FILE
from inspector.diagnosis.miss_report import MissReport, scaled
from inspector.logs.request import Request
from inspector.predict.keys import KeyedRequest
from inspector.predict.protocol import CacheSetup
from inspector.predict.replay import Totals, shares, totals
from inspector.prompts.encoder import Encoder
from inspector.prompts.tokenized import TokenizedRequest
from inspector.prompts.tokenizing import tokenized
from inspector.runtime.progress import Meter, Progress
from inspector.runtime.spool import Portable, Spool, spooled

# A pass over all requests. It may run in another process.
Pass = Callable[[Iterable[KeyedRequest]], Any]
# The prompts that change, by index. None if one of them cannot be tokenized.
_Prompts = Mapping[int, TokenizedRequest] | None


class Edit(Struct, frozen=True):
    """A change to what requests ask of the cache, such as their breakpoints. It gets each group of indexes in turn."""

    apply: Callable[[list[Request]], Iterable[Request]]
    groups: tuple[tuple[int, ...], ...]


class Change(Struct, frozen=True):
    fixes: Fixes = ()
    # Made in order, after the fixes.
    edits: tuple[Edit, ...] = ()
    # None for the cache as it is.
    setup: CacheSetup | None = None

    def __bool__(self) -> bool:
        return bool(self.fixes or self.edits or self.setup)

    def __add__(self, later: "Change") -> "Change":
        return Change(self.fixes + later.fixes, self.edits + later.edits, later.setup or self.setup)


class Replayer:
    def __init__(self, history: History, encoder: Encoder, budget: Budget) -> None:
        """A history that is on disk can only be replayed on other caches. Its `excerpt` takes any change."""
        self.history, self.setup, self.pricing, self.budget = history, history.setup, history.pricing, budget
        self.encoder = encoder.for_fixes()
        self._totals: dict[Change, Totals | None] = {}
        # By unit of cache.
        self._keys: dict[str | None, _Keys] = {}
        # For each set of applications, only the latest fixes are kept.
        self._applied: dict[frozenset[int], tuple[Fixes, Applied, _Prompts]] = {}
        self._edited: LRUCache[Change, _Prompts] = LRUCache(4)

    @property
    def now(self) -> Totals:
        """With no change. A live cache may have done otherwise, so each change is set against this."""
        return self.on(self.setup)

    def remember_now(self, now: Totals) -> None:
        """For a history that came from such a replay, which then need not be made again."""
        self._totals[Change()] = now

    def totals(self, change: Change) -> Totals | None:
        """None if a request would be refused, as the figures would not compare."""
        if change.setup == self.setup:
            change = replace(change, setup=None)
        if change not in self._totals:
            requests = self._requests(change)
            found = None if requests is None else totals(requests, change.setup or self.setup, self.pricing)
            self._totals[change] = found if found and found.requests == len(self.history) else None
        return self._totals[change]

    def on(self, setup: CacheSetup) -> Totals:
        """It must have room for every request."""
        found = self.totals(Change(setup=setup))
        assert found is not None
        return found

    def shares(self, change: Change) -> dict[int, Totals] | None:
        """By index, without the requests that the cache would refuse. None if the template refuses one."""
        requests = self._requests(change)
        return None if requests is None else dict(shares(requests, change.setup or self.setup, self.pricing))

    def prepare(self, setups: Iterable[CacheSetup]) -> None:
        """Replays on them side by side, for `on`."""
        new = [
            setup for setup in dict.fromkeys(setups) if setup != self.setup and Change(setup=setup) not in self._totals
        ]
        found = self.run([partial(totals, setup=setup, pricing=self.pricing) for setup in new])
        self._totals.update(zip((Change(setup=setup) for setup in new), found, strict=True))

    def run(self, passes: Sequence[Pass]) -> Iterator[Any]:
        """Their results, in order."""
        workers = self.budget.workers
        if len(passes) > 1 and workers.running and not self.setup.facts.compares_tokens:
            meter = Meter(self.budget.progress, "Trying other caches", "replays")
            return meter.over(workers.map(partial(_run, self._portable), passes), len(passes))
        return (one_pass(self.metered) for one_pass in passes)

    @cached_property
    def keyed(self) -> Sequence[KeyedRequest]:
        """The requests as they are, in order of arrival."""
        return self.history.keyed or list(map(self.setup.fitted, self._keyed_for(self.setup).originals))

    @property
    def metered(self) -> Iterable[KeyedRequest]:
        return self.keyed if self.history.is_whole else _Metered(self.keyed, self.budget.progress)

    def applied(self, fixes: Fixes) -> Iterator[tuple[Applied, _Prompts]]:
        """Fixes of different applications do not meet, so each set of them is applied once for all replays."""
        for applications, some in by_applications(fixes).items():
            if applications not in self._applied or self._applied[applications][0] != some:
                applied = apply_fixes(some, self.history.reports)
                self._applied[applications] = some, applied, self._tokenized(applied.requests.values(), {})
            yield self._applied[applications][1:]

    def prompts(self, change: Change) -> _Prompts:
        if not change.edits:
            parts = [prompts for _, prompts in self.applied(change.fixes)]
            return None if None in parts else {at: one for part in parts if part for at, one in part.items()}
        if (key := replace(change, setup=None)) not in self._edited:
            if (before := self.prompts(Change(change.fixes, change.edits[:-1]))) is None:
                return None
            edit, requests = change.edits[-1], list[Request]()
            for group in edit.groups:
                requests += edit.apply([(before.get(at) or self.history[at].prompt).request for at in group])
            after = self._tokenized(requests, before)
            self._edited[key] = None if after is None else {**before, **after}
        return self._edited[key]

    def diagnosed(self, change: Change) -> list[MissReport]:
        """The reports, with what the changed prompts' text would still cost."""
        if (prompts := self.prompts(change)) is None:
            return []
        return self._diagnosed((prompts.get(report.index, report.prompt), report) for report in self.history.reports)

    def excerpt(self, arrivals: Sequence[int]) -> "Replayer":
        """For a history that is on disk: the requests at these places, with their text."""
        assert isinstance(self.history.reports, Spool) and self.history.reread
        bare = {report.index: report for report in self.history.reports.at(arrivals)}
        reports = self._diagnosed((prompt, bare[prompt.index]) for prompt in self.history.reread(set(bare)))
        return Replayer(History.of(reports, self.setup, self.pricing), self.encoder, self.budget)

    def _diagnosed(self, pairs: Iterable[tuple[TokenizedRequest, MissReport]]) -> list[MissReport]:
        """Each report with this prompt, and with what its text costs among these. It keeps its application."""
        diagnoser, reports = Diagnoser(self.encoder, FOR_A_FILE), []
        for prompt, report in pairs:
            diagnosis = replace(diagnoser.observe(prompt), application=report.diagnosis.application)
            if report.prompt_tokens != report.prompt.num_tokens:
                diagnosis = scaled(diagnosis, report.prompt_tokens / report.prompt.num_tokens)
            diagnoser.add_reply(prompt)
            reports.append(replace(report, prompt=prompt, diagnosis=diagnosis))
        return reports

    def _tokenized(self, requests: Iterable[Request], before: Mapping[int, TokenizedRequest]) -> _Prompts:
        old = {
            request.index: (request, before.get(request.index) or self.history[request.index].prompt)
            for request in requests
        }
        new_texts = [request for request, was in old.values() if request.prompt is not was.request.prompt]
        prompts = {at: replace(was, request=request) for at, (request, was) in old.items()}
        for prompt in tokenized(new_texts, self.encoder, self.budget.workers):
            if not isinstance(prompt, TokenizedRequest):
                return None
            # A recording's encoder does not know the name that the model ran under.
            prompts[prompt.index] = replace(prompt, model=prompts[prompt.index].model)
        return prompts

    def _requests(self, change: Change) -> Iterable[KeyedRequest] | None:
        setup = change.setup or self.setup
        if not (change.fixes or change.edits) and setup.facts.unit == self.setup.facts.unit:
            return self.metered
        if (prompts := self.prompts(change)) is None:
            return None
        return self._keyed_for(setup).with_prompts(prompts)

    def _keyed_for(self, setup: CacheSetup) -> "_Keys":
        if (unit := setup.facts.unit) not in self._keys:
            self._keys[unit] = _Keys(self.setup if unit == self.setup.facts.unit else setup, self.history.reports)
        return self._keys[unit]

    @cached_property
    def _portable(self) -> Portable:
        keyed = self.keyed
        return (keyed if isinstance(keyed, Spool) else spooled(map(KeyedRequest.without_text, keyed))).portable


class _Keys:
    """Keys compare only within one maker, so the unchanged prompts get new ones too."""

    def __init__(self, setup: CacheSetup, reports: Iterable[MissReport]) -> None:
        self._make = setup.key_maker()
        self.originals = [self._make(report.prompt, None) for report in reports]
        # By index, its latest changed prompt, and that one with its keys.
        self._latest: dict[int, tuple[TokenizedRequest, KeyedRequest]] = {}

    def with_prompts(self, prompts: Mapping[int, TokenizedRequest]) -> Iterator[KeyedRequest]:
        for original in self.originals:
            prompt = prompts.get(index := original.prompt.index)
            if prompt and (index not in self._latest or self._latest[index][0] is not prompt):
                self._latest[index] = prompt, self._make(prompt, original)
            yield self._latest[index][1] if prompt else original


class _Metered(Struct, frozen=True):
    """Unlike a generator, it can be read more than once."""

    requests: Sequence[KeyedRequest]
    progress: Progress

    def __iter__(self) -> Iterator[KeyedRequest]:
        return Meter(self.progress, "Trying another cache").over(self.requests, len(self.requests))


def _run(requests: Portable, one_pass: Pass) -> Any:
    return one_pass(requests)
