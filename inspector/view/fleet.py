"""The findings of all replicas together. Their requests are replayed as `analyze` replays the logs of replicas."""

import heapq
from collections.abc import Callable, Hashable, Sequence
from functools import partial

from msgspec.structs import replace

from inspector.analysis.observer import Observer
from inspector.diagnosis.memory import FOR_A_LOG
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.replay import replay
from inspector.view.findings import Ranking, rank
from inspector.view.source import setup_of
from inspector.view.watched_cache import WatchedCache


def alike(replicas: Sequence[WatchedCache]) -> list[list[WatchedCache]]:
    """Grouped by what a router can choose among: one model, with one block size."""
    groups: dict[Hashable, list[WatchedCache]] = {}
    for watched in replicas:
        if info := watched.timeline.live.info:
            groups.setdefault((watched.stats.model or info.model, info.block_size), []).append(watched)
    return list(groups.values())


def changes(replicas: Sequence[WatchedCache]) -> Hashable:
    """Differs whenever their findings may."""
    return tuple((watched.attribution.changes, watched.timeline.live.num_prompts) for watched in replicas)


def rankings(replicas: Sequence[WatchedCache]) -> Callable[[], list[Ranking]]:
    """One for each group. It takes their requests now, and returns the slow work, which can run on a thread."""
    works = [ranking(group) for group in alike(replicas)]
    return lambda: [work() for work in works]


def ranking(group: Sequence[WatchedCache]) -> Callable[[], Ranking]:
    views, encoder, settings = [one.timeline.live for one in group], group[0].encoder, group[0].settings
    setups = [setup_of(view.info) for view in views]
    if len(group) == 1:
        return partial(rank, views[0].reports(), setups[0], encoder, settings, {}, views[0].unreplayed())
    # A replay's replicas are of one size, and every request has to fit.
    servers = (setup for setup in setups if isinstance(setup, Deployment))
    largest = max(servers, key=lambda server: server.cache.num_blocks or float("inf"))
    names = tuple(map(str, range(len(group))))
    setup = replace(largest, replicas=len(group), router="logged", replica_names=names)
    each = [
        [(one.time, name, one.report.prompt) for one in view.prompts.values() if one.report]
        for name, view in zip(names, views, strict=True)
    ]

    def work() -> Ranking:
        merged = (one for one in heapq.merge(*each, key=lambda one: one[0]) if not setup.refusal(one[2].num_tokens))
        prompts = (
            replace(prompt, request=replace(prompt.request, index=index, replica=name))
            for index, (_, name, prompt) in enumerate(merged)
        )
        make_keys = setup.key_maker()
        outcomes = replay((setup.fitted(make_keys(prompt, None)) for prompt in prompts), setup, FOR_A_LOG)
        reports = [report for _, report in Observer(setup, encoder, FOR_A_LOG).reports(outcomes)]
        return rank(reports, setup, encoder, settings, {})

    return work
