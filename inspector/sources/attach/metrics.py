"""A server's Prometheus metrics: its cache's size, and its own count of hits."""

from collections.abc import Collection, Iterable, Sequence

import urllib3
from msgspec import Struct
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from engine import events as ev
from engine.errors import UserError
from inspector.sources.attach.address import TierSize
from inspector.view.validation import MOST_BLOCKS

_TIMEOUT_SECONDS = 5
_LARGEST_REPLY = 32 << 20
_NOT_READY = (502, 503, 504)
# Each figure has several names, and the first that a server has is used.
_PROMPT, _CACHED = "vllm:prompt_tokens_total", "vllm:prompt_tokens_cached_total"
_QUERIED = ("vllm:prefix_cache_queries_total", "vllm:gpu_prefix_cache_queries_total", "sglang:prompt_tokens_total")
_HIT = ("vllm:prefix_cache_hits_total", "vllm:gpu_prefix_cache_hits_total", "sglang:cached_tokens_total")
_EXTERNAL = "vllm:external_prefix_cache_hits_total"
_BY_SOURCE = ("vllm:prompt_tokens_cached_by_source_total", "sglang:cached_tokens_total")
# Of SGLang's counts, only the scheduler's have a rank.
_SCHEDULED = "sglang:realtime_tokens_total"
_TIER_INFO, _HOST_TOKENS = "vllm:kv_offload_config_info", "sglang:hicache_host_total_tokens"
# A server has these only with a tier, and the second only with a disk behind that.
_OFFLOADED, _TIERING = "vllm:kv_offload_total_bytes_total", "vllm:kv_offload_tiering_"
# The labels that divide a count into its parts.
_PARTS = ("source", "cache_source", "mode")
_RUNNING = ("vllm:num_requests_running", "sglang:num_running_reqs")
_WAITING = ("vllm:num_requests_waiting", "sglang:num_queue_reqs")
_PREEMPTED = ("vllm:num_preemptions_total", "sglang:num_retracted_requests_total")
_STARTED = "process_start_time_seconds"
_WANTED = (
    *(_PROMPT, _CACHED, _EXTERNAL, _SCHEDULED, _TIER_INFO, _HOST_TOKENS, _OFFLOADED, _TIERING, _STARTED),
    *_BY_SOURCE,
    *_QUERIED,
    *_HIT,
    *_RUNNING,
    *_WAITING,
    *_PREEMPTED,
    "vllm:cache_config_info",
    "sglang:max_total_num_tokens",
    "sglang:page_size",
)


def fetch(url: str) -> bytes | None:
    """None where the server has no such page, or will not show it. Only that server is asked: no proxy, no redirect."""
    try:
        with (
            urllib3.PoolManager(retries=False, timeout=_TIMEOUT_SECONDS) as pool,
            pool.request("GET", url, preload_content=False) as reply,
        ):
            if reply.status in _NOT_READY:
                raise UserError(f"{url} answers {reply.status}. Is the server still loading?")
            return reply.read(_LARGEST_REPLY) if 200 <= reply.status < 300 else None
    except (urllib3.exceptions.HTTPError, ValueError) as error:
        raise UserError(f"Cannot reach {url}: {error.__cause__ or error}. Is the server running?") from error


class Metrics(Struct, frozen=True):
    samples: Sequence[Sample]

    @staticmethod
    def of(server: str) -> "Metrics":
        text = (fetch(f"{server}/metrics") or b"").decode(errors="replace")
        lines = "\n".join(line for line in text.splitlines() if line.startswith(_WANTED))
        try:
            return Metrics([s for family in text_string_to_metric_families(lines + "\n") for s in family.samples])
        except ValueError:
            return Metrics([])

    def counted(self, rank: int | None) -> ev.ServerCounted | None:
        """The hits are those that clients get, from every tier."""

        def total(*names: str, having: Collection[str] = ()) -> float:
            samples = self._first(names, rank)
            return sum(one.value for one in samples if not having or any(one.labels.get(k) in having for k in _PARTS))

        if self._first((_CACHED,), rank):
            queried, hit = total(_PROMPT), total(_CACHED)
        elif self._first(_QUERIED, rank):
            queried, hit = total(*_QUERIED), total(*_HIT) + total(_EXTERNAL)
        elif self._first((_SCHEDULED,), rank):
            hit = total(_SCHEDULED, having=["prefill_cache"])
            queried = hit + total(_SCHEDULED, having=["prefill_compute"])
        else:
            return None
        # Where a connector does not say which tier it read, that is taken to be in CPU memory.
        storage = total(*_BY_SOURCE, having=["disk", "storage", "p2p"])
        cpu = total(*_BY_SOURCE, having=["host", "external_unspecified"]) if total(*_BY_SOURCE) else total(_EXTERNAL)
        counts = queried, hit, cpu, storage
        return ev.ServerCounted(*map(int, counts)) if all(0 <= count < 2**63 for count in counts) else None

    def age(self) -> float:
        """In no unit: it is lower after a restart, and at no other time. 0 is unknown."""
        if started := self._first((_STARTED,), None):
            return -started[0].value
        return counted.queried_tokens if (counted := self.counted(None)) else 0

    def label(self, name: str) -> str | None:
        return next((value for sample in self.samples if (value := sample.labels.get(name))), None)

    def model(self) -> str | None:
        return self.label("model_name")

    def tier(self, rank: int | None) -> TierSize:
        block_size = self.size(rank)[0]
        for sample in self._setting(_TIER_INFO, rank):
            chunk = block_size * _whole(sample.labels.get("cpu_blocks_per_chunk"))
            return TierSize(chunk * _whole(sample.labels.get("cpu_num_chunks")), chunk)
        return next((TierSize(_whole(one.value), block_size) for one in self._setting(_HOST_TOKENS, rank)), TierSize())

    def offloads(self) -> bool:
        counted = self.counted(None)
        return bool(self._first((_OFFLOADED,), None) or (counted and counted.by_tier["GPU"] < counted.hit_tokens))

    def has_disk(self) -> bool:
        return any(sample.name.startswith(_TIERING) for sample in self.samples)

    def load(self) -> ev.ServerLoad | None:
        """Of all its ranks."""
        found = [self._first(names, None) for names in (_RUNNING, _WAITING, _PREEMPTED)]
        running, waiting, preempted = (sum(_whole(sample.value) for sample in samples) for samples in found)
        return ev.ServerLoad(running, waiting, preempted if found[2] else None) if found[0] else None

    def size(self, rank: int | None) -> tuple[int, int]:
        """The block size and the usable blocks, or 0."""
        for sample in self._setting("vllm:cache_config_info", rank):
            size, blocks = (_whole(sample.labels.get(name)) for name in ("block_size", "num_gpu_blocks"))
            # vLLM gives the sum over its engines under each one's label, and each reserves one block.
            engines = {other.labels.get("engine") for other in self.samples if other.name == sample.name}
            return size, max(blocks // len(engines) - 1, 0)
        names = ("sglang:page_size", "sglang:max_total_num_tokens")
        size, tokens = (next((_whole(sample.value) for sample in self._setting(name, rank)), 0) for name in names)
        return size, tokens // size if size else 0

    def _setting(self, name: str, rank: int | None) -> list[Sample]:
        """Unlike a count, a size that names no rank holds for each."""
        return self._first((name,), rank) or [one for one in self._first((name,), None) if _rank_of(one) is None]

    def _first(self, names: Iterable[str], rank: int | None) -> list[Sample]:
        of_rank = [sample for sample in self.samples if rank is None or _rank_of(sample) == str(rank)]
        return next((found for name in names if (found := [sample for sample in of_rank if sample.name == name])), [])


def _rank_of(sample: Sample) -> str | None:
    return sample.labels.get("engine", sample.labels.get("dp_rank"))


def _whole(value: str | float | None) -> int:
    try:
        return number if 0 <= (number := int(float(value or 0))) <= MOST_BLOCKS else 0
    except (ValueError, OverflowError):
        return 0
