"""A server's Prometheus metrics: its cache's size, and its own count of hits."""

from collections.abc import Iterable, Sequence

import urllib3
from msgspec import Struct
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from engine import events as ev
from engine.errors import UserError
from inspector.view.validation import MOST_BLOCKS

_TIMEOUT_SECONDS = 5
_LARGEST_REPLY = 32 << 20
# Each figure has several names, and the first that a server has is used.
_QUERIED = ("vllm:prefix_cache_queries_total", "vllm:gpu_prefix_cache_queries_total", "sglang:prompt_tokens_total")
_HIT = ("vllm:prefix_cache_hits_total", "vllm:gpu_prefix_cache_hits_total", "sglang:cached_tokens_total")
_RUNNING = ("vllm:num_requests_running", "sglang:num_running_reqs")
_WAITING = ("vllm:num_requests_waiting", "sglang:num_queue_reqs")
_PREEMPTED = ("vllm:num_preemptions_total", "sglang:num_retracted_requests_total")
_WANTED = (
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
        queried, hit = (sum(sample.value for sample in self._first(names, rank)) for names in (_QUERIED, _HIT))
        return ev.ServerCounted(int(queried), int(hit)) if 0 < queried < 2**63 and 0 <= hit < 2**63 else None

    def load(self) -> ev.ServerLoad | None:
        """Of all its ranks."""
        found = [self._first(names, None) for names in (_RUNNING, _WAITING, _PREEMPTED)]
        running, waiting, preempted = (sum(_whole(sample.value) for sample in samples) for samples in found)
        return ev.ServerLoad(running, waiting, preempted if found[2] else None) if found[0] else None

    def size(self, rank: int | None) -> tuple[int, int]:
        """The block size and the usable blocks, or 0."""
        for sample in self._first(("vllm:cache_config_info",), rank):
            size, blocks = (_whole(sample.labels.get(name)) for name in ("block_size", "num_gpu_blocks"))
            # vLLM gives the sum over its engines under each one's label, and each reserves one block.
            engines = {other.labels.get("engine") for other in self.samples if other.name == sample.name}
            return size, max(blocks // len(engines) - 1, 0)
        names = ("sglang:page_size", "sglang:max_total_num_tokens")
        size, tokens = (next((_whole(sample.value) for sample in self._first((name,), rank)), 0) for name in names)
        return size, tokens // size if size else 0

    def _first(self, names: Iterable[str], rank: int | None) -> list[Sample]:
        of_rank = [
            s
            for s in self.samples
            if rank is None or s.labels.get("engine", s.labels.get("dp_rank", str(rank))) == str(rank)
        ]
        return next((found for name in names if (found := [sample for sample in of_rank if sample.name == name])), [])


def _whole(value: str | float | None) -> int:
    try:
        return number if 0 <= (number := int(float(value or 0))) <= MOST_BLOCKS else 0
    except (ValueError, OverflowError):
        return 0
