"""The only what-if: the same requests again, with other prompts, other options or another cache."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from copy import copy
from functools import cached_property, partial
from itertools import starmap
from operator import attrgetter
from typing import Any, TypeVar, cast

from cachebox import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from inspector.analysis.budget import Budget
from inspector.analysis.fixes import Applied, Fixer, Fixes, by_applications
from inspector.analysis.history import History
from inspector.analysis.observer import Observer
from inspector.diagnosis.diagnoser import Diagnoser
from inspector.diagnosis.memory import FOR_A_FILE, FOR_A_LOG
from inspector.diagnosis.miss_report import MissReport, scaled
from inspector.logs.request import Request
from inspector.predict.keys import KeyedRequest
from inspector.predict.protocol import CacheSetup
from inspector.predict.replay import Shares, Totals, replay, shares, summed, totals
from inspector.prompts.encoder import Encoder
from inspector.prompts.prices import Pricing
from inspector.prompts.tokenized import TokenizedRequest
from inspector.prompts.tokenizing import tokenized
from inspector.runtime.background import giving_way
from inspector.runtime.progress import Meter, Progress
from inspector.runtime.spool import Portable, Spool, spooled

T = TypeVar("T")
# A pass over all requests. It may run in another process.
Pass = Callable[[Iterable[KeyedRequest]], Any]
# The prompts that change, by index. None if one of them cannot be tokenized.
_Prompts = Mapping[int, TokenizedRequest] | None
_UNCOUNTED = Totals(requests=1)


class Edit(Struct, frozen=True):
    """A change to what requests ask of the cache, such as their breakpoints. It gets each group of indexes in turn."""

    apply: Callable[[list[Request]], Iterable[Request]]
    groups: tuple[tuple[int, ...], ...]
    # Lower stages are made first, as a lifetime is set on the breakpoints that another edit places.
    stage: int = 0


class Change(Struct, frozen=True):
    fixes: Fixes = ()
    # Made in order, after the fixes.
    edits: tuple[Edit, ...] = ()
    # None for the cache as it is.
    setup: CacheSetup | None = None
    # Takes the place of the plain replay, for a fix that sends more requests.
    sender: Callable[[Iterable[KeyedRequest], CacheSetup, Pricing | None], Shares] | None = None

    def __bool__(self) -> bool:
        return bool(self.fixes or self.edits or self.setup or self.sender)

    @property
    def applications(self) -> frozenset[int] | None:
        """Those whose prompts it changes. None if it may concern any request."""
        if self.edits or self.setup or self.sender:
            return None
        return frozenset().union(*(fix.applications for fix in self.fixes))


def changed_fields(base: object, changed: object, path: str = "") -> set[str]:
    if not (isinstance(base, Struct) and type(base) is type(changed)):
        # Two changes to one set do not clash, as `rebased` joins them.
        return {path} if base != changed and not isinstance(base, frozenset) else set()
    names = base.__struct_fields__
    return set().union(*(changed_fields(getattr(base, one), getattr(changed, one), f"{path}.{one}") for one in names))


def rebased(base: T, changed: T, onto: T) -> T:
    """`onto`, with each option that `changed` sets otherwise than `base`."""
    if base == changed:
        return onto
    if isinstance(onto, frozenset) and isinstance(changed, frozenset):
        return cast(T, onto | changed)
    if not (isinstance(onto, Struct) and type(base) is type(changed) is type(onto)):
        return changed
    sides = base, changed, onto
    return replace(onto, **{name: rebased(*(getattr(one, name) for one in sides)) for name in onto.__struct_fields__})


class Replayer:
    def __init__(self, history: History, encoder: Encoder, budget: Budget) -> None:
        """A history that is on disk can only be replayed on other caches. Its `sample` takes any change."""
        self.history, self.setup, self.pricing, self.budget = history, history.setup, history.pricing, budget
        self.encoder = encoder.for_fixes()
        self._totals: dict[Change, Totals | None] = {}
        self._weights: Mapping[int, float] | None = None
        self._whole = history
        # By unit of cache.
        self._keys: dict[str | None, _Keys] = {}
        self._fixer = Fixer(history.reports)
        # For each set of applications, the tokens of only the latest few sets of fixes are kept.
        self._fixed = defaultdict[frozenset[int], LRUCache[Fixes, _Prompts]](lambda: LRUCache(3))
        self._edited: LRUCache[Change, _Prompts] = LRUCache(4)

    @property
    def now(self) -> Totals:
        """With no change. A live cache may have done otherwise, so each change is set against this."""
        return self.on(self.setup)

    def remember_now(self, now: Totals) -> None:
        """For a history that came from such a replay, which then need not be made again."""
        self._totals[Change()] = now

    def combined(self, changes: Iterable[Change]) -> Change:
        made = Change()
        for change in changes:
            setup = made.setup or change.setup
            if made.setup and change.setup:
                setup = rebased(self.setup, change.setup, made.setup)
            edits = tuple(sorted(made.edits + change.edits, key=attrgetter("stage")))
            made = Change(made.fixes + change.fixes, edits, setup, change.sender or made.sender)
        return made

    def totals(self, change: Change) -> Totals | None:
        """None if a request would be refused, as the figures would not compare."""
        setup = None if change.setup == self.setup else change.setup
        change = replace(change, fixes=self._fixer.in_order(change.fixes), setup=setup)
        if change not in self._totals:
            requests, send = self._requests(change), change.sender or shares
            sent = () if requests is None else send(requests, change.setup or self.setup, self.pricing)
            found = summed(self._weighted(sent))
            self._totals[change] = found if found.requests >= len(self.history) else None
        return self._totals[change]

    def on(self, setup: CacheSetup) -> Totals:
        """It must have room for every request."""
        found = self.totals(Change(setup=setup))
        assert found is not None
        return found

    def shares(self, change: Change, only: Set[int] | None = None) -> dict[int, Totals] | None:
        """By index, without the requests that the cache would refuse. None if the template refuses one.

        With `only`, no other request is sent.
        """
        if (requests := self._requests(change)) is None:
            return None
        sent = (one for one in requests if only is None or one.prompt.request.index in only)
        return dict(self._weighted(shares(sent, change.setup or self.setup, self.pricing)))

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

    def applied(self, fixes: Fixes) -> list[Applied]:
        """Fixes of different applications do not meet, so each set of them is applied once for all replays."""
        return list(map(self._fixer.applied, by_applications(fixes).values()))

    def _fixed_prompts(self, applications: frozenset[int], fixes: Fixes) -> _Prompts:
        if (fixes := self._fixer.in_order(fixes)) not in (known := self._fixed[applications]):
            known[fixes] = self._tokenized(self._fixer.applied(fixes).requests.values(), {})
        return known[fixes]

    def prompts(self, change: Change) -> _Prompts:
        if not change.edits:
            parts = list(starmap(self._fixed_prompts, by_applications(change.fixes).items()))
            return None if None in parts else {at: one for part in parts if part for at, one in part.items()}
        if (key := Change(change.fixes, change.edits)) not in self._edited:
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

    def after(self, change: Change) -> "Replayer | None":
        """The log as it would be with this change, explained anew. Each request keeps its application."""
        if self.totals(change) is None:
            return None
        setup, prompts = change.setup or self.setup, self.prompts(change) or {}
        make_keys, history = setup.key_maker(), History(setup, self.pricing)
        requests = (
            make_keys(prompts[one.prompt.index], one) if one.prompt.index in prompts else make_keys(one.prompt, None)
            for one in self._keyed_for(setup).originals
        )
        outcomes = replay(map(setup.fitted, requests), setup, FOR_A_LOG)
        for keyed, report in Observer(setup, self.encoder, FOR_A_LOG).reports(outcomes):
            application = self.history[report.index].diagnosis.application
            history.add(replace(report, diagnosis=replace(report.diagnosis, application=application)), keyed)
        fixed = Replayer(history, self.encoder, self.budget)
        fixed.remember_now(history.totals)
        return fixed

    def sample(self, arrivals: Sequence[int]) -> "Replayer":
        """For a history that is on disk: the requests at these places, with their text."""
        assert isinstance(self.history.reports, Spool) and self.history.reread
        bare = {report.index: report for report in self.history.reports.at(arrivals)}
        reports = self._diagnosed((prompt, bare[prompt.index]) for prompt in self.history.reread(set(bare)))
        return Replayer(History.of(reports, self.setup, self.pricing), self.encoder, self.budget)

    def weighted(self, weights: Mapping[int, float], whole: History) -> "Replayer":
        """For a sample: its totals and shares count each request this many times, and are so the whole log's."""
        weighted = copy(self)
        weighted._totals, weighted._weights, weighted._whole = {}, weights, whole
        return weighted

    def shows_enough(self, indexes: Sequence[int], least: int) -> bool:
        """Whether it has all of these requests' application, or counts at least this many of them."""
        application = self.history.application_of(indexes[0]) or 0
        if self.history.application_tokens[application] == self._whole.application_tokens[application]:
            return True
        return sum(index in (self._weights or ()) for index in indexes) >= least

    def _weighted(self, sent: Shares) -> Shares:
        if (weights := self._weights) is None:
            return sent
        # Each still counts as one request, which shows whether any was refused.
        return ((at, replace(one.scaled(weights[at]), requests=1) if at in weights else _UNCOUNTED) for at, one in sent)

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
        old = {at: (request, was) for at, (request, was) in old.items() if request is not was.request}
        new_texts = [request for request, was in old.values() if request.prompt is not was.request.prompt]
        prompts = {at: replace(was, request=request) for at, (request, was) in old.items()}
        for at, (request, was) in old.items():
            if request.model and request.model != was.request.model:
                prompts[at] = replace(prompts[at], model=request.model)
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
        self.originals = [self._make(report.prompt, None) for report in giving_way(reports)]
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
