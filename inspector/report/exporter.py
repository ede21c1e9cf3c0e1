"""`--metrics-port`: a monitor's sums and findings, for Prometheus. Every label's value is one of our own words."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from engine.errors import UserError
from inspector.runtime.background import Threaded
from inspector.sources.monitor import Monitor
from inspector.view import fleet
from inspector.view.findings import Ranking

# Findings get a twentieth of the time while requests keep coming.
_REST = 19
_COUNTERS = (
    ("requests", "requests", "Requests that were served."),
    ("prompt_tokens", "prompt_tokens", "Their prompt tokens."),
    ("reported_prompt_tokens", "reported_prompt_tokens", "Prompt tokens of which the server reported the hits."),
)
_OF_FINDINGS = (
    ("lost_tokens", "lost_tokens", "Tokens that the findings of a kind cost the latest requests."),
    ("saved_tokens", "saved_tokens", "Tokens that their fixes save in a replay of those requests."),
    ("lost_dollars", "lost_cost", "What the lost tokens cost."),
    ("saved_dollars", "saved_cost", "What the fixes save."),
)


class Exporter(Collector):
    """A feed, so that it keeps the findings up to date with or without a screen. A scrape reads the last ones."""

    def __init__(self, monitor: Monitor, host: str, port: int) -> None:
        self._monitor, self._rankings = monitor, Threaded[list[Ranking]]([], rest=_REST)
        registry, host = CollectorRegistry(), host.strip("[]")
        registry.register(self)
        try:
            self._server, _ = start_http_server(port, host, registry)
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise UserError(f"Cannot listen on {host}:{port}: {reason}. Pass another --metrics-port.") from error
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._server.server_port}/metrics"
        monitor.feeds.append(self)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def trouble(self) -> None:
        """It has none once it listens."""

    def pump(self) -> bool:
        self._rankings.want(fleet.changes(self._monitor.replicas), self._prepare)
        return self._rankings.advance(math.inf)

    def _prepare(self) -> Callable[[], list[Ranking]]:
        work = fleet.rankings(self._monitor.replicas)

        def or_the_last() -> list[Ranking]:
            try:
                return work()
            except UserError as error:
                # That is no reason for a proxy to stop.
                self._monitor.warn(f"The findings in the metrics are out of date. {error}")
                return self._rankings.result

        return or_the_last

    def collect(self) -> Iterator[Metric]:
        totals = [watched.totals.read() for watched in self._monitor.replicas]

        def total(field: str) -> float:
            return sum(getattr(sums, field) for sums, _ in totals)

        for name, field, meaning in _COUNTERS:
            yield CounterMetricFamily(f"prefix_inspect_{name}", meaning, total(field))
        if total("priced"):
            yield CounterMetricFamily(
                "prefix_inspect_cost_dollars", "The input bill of priced requests.", total("cost")
            )
        cached = {"predicted": total("cached_tokens"), "reported": total("reported_cached_tokens")}
        yield _labelled(CounterMetricFamily, "cached_tokens", "Prompt tokens that hit.", "basis", cached)
        reasons = Counter[str]()
        for _, ledger in totals:
            reasons.update(ledger)
        yield _labelled(CounterMetricFamily, "uncached_tokens", "Prompt tokens that missed.", "reason", reasons)
        rankings = self._rankings.result
        covered = sum(ranking.sums.prompt_tokens for ranking in rankings)
        yield GaugeMetricFamily("prefix_inspect_analyzed_tokens", "Prompt tokens that the findings are of.", covered)
        for name, field, meaning in _OF_FINDINGS:
            by_kind: dict[str, float] = {}
            for finding in (finding for ranking in rankings for finding in ranking.findings):
                if (value := getattr(finding, field)) is not None:
                    by_kind[finding.cause.kind] = by_kind.get(finding.cause.kind, 0) + value
            yield _labelled(GaugeMetricFamily, f"finding_{name}", meaning, "kind", by_kind)


def _labelled(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    meaning: str,
    label: str,
    values: Mapping[str, float],
) -> Metric:
    family = kind(f"prefix_inspect_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
