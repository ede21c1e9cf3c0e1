"""Prometheus metrics, under vLLM's names so that its dashboards and `attach` read them."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from engine import events as ev
from inspector.view.cache import CacheView


class _Figures(Collector):
    def __init__(self, view: CacheView, info: ev.Ready) -> None:
        self._view, self._info = view, info

    def collect(self) -> Iterator[Metric]:
        view, info = self._view, self._info
        labels = {"engine": "0", "model_name": info.model}
        running = sum(view.prompts[request].status in ("prefill", "decoding") for request in view.active)
        counters = (
            ("vllm:prefix_cache_queries", "Prompt tokens looked up.", view.prompt_tokens),
            ("vllm:prefix_cache_hits", "Prompt tokens that hit.", view.cached_tokens),
            ("prefix_inspect:evicted_blocks", "Cached blocks evicted.", view.pool.evictions),
        )
        gauges = (
            ("vllm:kv_cache_usage_perc", "The share of blocks that requests hold.", view.pool.in_use / info.num_blocks),
            ("vllm:num_requests_running", "Requests that hold blocks.", running),
            ("vllm:num_requests_waiting", "Requests that wait for room.", len(view.active) - running),
            ("prefix_inspect:cached_blocks", "Cached blocks that no request holds.", view.pool.num_idle),
        )
        for kind, figures in ((CounterMetricFamily, counters), (GaugeMetricFamily, gauges)):
            for name, meaning, value in figures:
                family = kind(name, meaning, labels=list(labels))
                family.add_metric(list(labels.values()), value)
                yield family
        size_labels = ["engine", "block_size", "num_gpu_blocks"]
        size = GaugeMetricFamily("vllm:cache_config_info", "The pool's size.", labels=size_labels)
        # vLLM's count includes a block that it reserves.
        size.add_metric(["0", str(info.block_size), str(info.num_blocks + 1)], 1)
        yield size


def exposition(view: CacheView) -> bytes:
    return generate_latest(_Figures(view, view.info)) if view.info else b""
