"""The advisor for a server of the user's own, and the parts of a report that only such a server has."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from engine.cache.groups import groups_text
from engine.events import OffloadRules
from inspector.analysis.advisors.blocks import BlockAdvisor
from inspector.analysis.advisors.hybrid import not_kept_findings
from inspector.analysis.advisors.slots import matching_options, slot_findings, with_reuse
from inspector.analysis.exposure import exposures
from inspector.analysis.finding import Conclusion, Finding
from inspector.analysis.remedies import fitting_tier, most_on_a_gpu
from inspector.analysis.replayer import Replayer
from inspector.analysis.result import Analysis
from inspector.analysis.reuse import GrowingReuse
from inspector.analysis.shared_prefixes import most_shared
from inspector.analysis.sizes import memory_text
from inspector.analysis.sums import NOTABLE, OTHER_LENGTH
from inspector.diagnosis.ledger import EVICTED
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.log import Log
from inspector.logs.request import OTHER_SETTINGS, Caveat
from inspector.predict.blocks.options import counts_later_sample
from inspector.predict.keys import KeyedRequest, KeyMaker
from inspector.predict.replay import totals
from inspector.prompts.encoder import Encoder
from inspector.runtime.spool import Spool
from inspector.runtime.wording import count

# A timing side channel is looked for among this many requests of a long log.
_MOST_WITH_USERS = 2000
_FEW_USERS = f"A timing side channel was looked for in the first {_MOST_WITH_USERS:,} requests with a user."
_OTHER_LENGTH = Caveat(
    "The server counted another number of prompt tokens than we do, so its tokenizer or template differs, or the "
    "prompt changed on its way there. Pass its --model or --chat-template."
)
_FEWER_SENT = Caveat(
    "The agent counted far fewer tokens than its history has, so it sent a shortened one.", partial=True
)
_LATER_SAMPLE = Caveat(
    "With n above 1, the server counts the whole prompt as cached, though it computed what was new once. Our counts "
    "follow it, and so hide what these requests lose. To see that, take n out of the log.",
    estimate=False,
)
_OTHERS_COUNTED = (
    "The servers' settings differ. The replay and its advice are for the latest ones alone, with blocks of {}."
)
_OTHER_SLOTS = "The counts that the server reported fit {}. If it was started so, pass that."
_RADIX_ESTIMATE = (
    "For a log this long, the sizes are worked out as if single blocks were evicted, so they are estimates."
)


class ServerAdvisor(BlockAdvisor):
    def __init__(self, replayer: Replayer) -> None:
        super().__init__(replayer)
        self._with_users: list[tuple[KeyedRequest, MissReport]] = []
        self._as_one_model, self._one_model = Spool[KeyedRequest](), KeyMaker(self.deployment, as_one_model=True)

    def begin(self, log: Log, encoder: Encoder) -> None:
        self._encoder, self.overlaps = encoder, log.overlaps
        if isinstance(self.history.keyed, Spool):
            self.growing_reuse = GrowingReuse(self.history.keyed, self.deployment, self.replayer.budget.workers)
        self._partitions = len({(r.model or encoder.options.model_name, r.adapter) for r in log.representatives})

    def watch(self, keyed: KeyedRequest, report: MissReport) -> None:
        prompt, request, encoder = keyed.prompt, keyed.prompt.request, self._encoder
        if request.reported_prompt_tokens not in (None, prompt.num_tokens):
            encoder.notes.add(_OTHER_LENGTH, request.place)
        if counts_later_sample(request, self.deployment.cache.kind):
            encoder.notes.add(_LATER_SAMPLE, request.place)
        # Logged ids may come from any model, so the default one's context says nothing about them.
        is_of_this_model = encoder.tokenizes(request) or encoder.options.names_tokenizer
        if is_of_this_model and (context := encoder.tokenizer.spec.context_length) and prompt.num_tokens > context:
            text = (
                f"Longer than the context of {encoder.tokenizer.name}, {context:,} tokens. They are counted, though "
                "that model would refuse them. If your server runs another, pass its --model."
            )
            encoder.notes.add(Caveat(text, estimate=False), request.place)
        if self._partitions > 1:
            self._as_one_model.append(self._one_model.of(prompt, keyed).without_text())
        if self.growing_reuse:
            self.growing_reuse.catch_up()
        if self.history.is_whole:
            self._with_users.append((keyed, report))
        elif request.user and len(self._with_users) < _MOST_WITH_USERS:
            diagnosis = replace(report.diagnosis, nearest=None, relative=None)
            self._with_users.append((keyed, replace(report, diagnosis=diagnosis)))
            if len(self._with_users) == _MOST_WITH_USERS:
                self.shortcuts.append(_FEW_USERS)

    def findings(self) -> list[Finding]:
        of_cache = (*self.size_findings(), *not_kept_findings(self), *slot_findings(self), *self.other_findings())
        return [*of_cache, *super().findings()]

    def declined(self, finding: Finding, dearer: float) -> Finding:
        if finding.keys and dearer < NOTABLE:
            return finding.with_note("It pays off once the cache keeps these prompts.")
        # A preempted request has waited, even if it computed nothing a second time.
        return finding if finding.cause.kind == "preemption" else finding.declined(dearer)

    def conclude(self, found: Conclusion) -> Conclusion:
        return replace(found, findings=[with_reuse(finding, self) for finding in found.findings])

    def describe(self, analysis: Analysis) -> Analysis:
        replayer, deployment, encoder = self.replayer, self.deployment, self._encoder
        size, warnings, step_range = deployment.cache.block_size, [], None
        replayer.budget.progress("Trying other caches")
        self._check_file_totals(analysis.log)
        if self.capacity.is_estimate:
            warnings.append(_RADIX_ESTIMATE)
        if deployment.cache.slots and self.history.sums.disagrees and (options := matching_options(self)):
            warnings.append(_OTHER_SLOTS.format(options))
        if step := deployment.step_ms:
            replayer.prepare(others := [replace(deployment, step_ms=step * factor) for factor in (0.5, 2)])
            step_range = step, replayer.on(others[0]).hit_rate, replayer.on(others[1]).hit_rate
        together = totals(self._as_one_model, deployment) if self._as_one_model else self.history.totals
        tokenizer = encoder.tokenizer.name if any(map(encoder.tokenizes, analysis.log.representatives)) else None
        return replace(
            analysis,
            warnings=warnings,
            settings={"model": encoder.options.model_name, "tokenizer": tokenizer, **self._settings()},
            method=[" · ".join(self._cache_facts(analysis)), " · ".join(self._schedule_facts(analysis.log))],
            remarks=[_OTHERS_COUNTED.format(size)] if OTHER_SETTINGS in encoder.notes.counts else [],
            capacity=self.capacity,
            remedies=self.remedies if self._needs_more_room(analysis) else (),
            unnamed_tier=self._unnamed_tier(analysis.log),
            shared_prefixes=most_shared(self.reuse[1], replayer.keyed, size),
            routers=self.routers,
            exposures=exposures(self._with_users, size, encoder.quote),
            step_range=step_range,
            partitions=self._partitions,
            lost_between_models=max(self.history.totals.computed - together.computed, 0),
        )

    def _unnamed_tier(self, log: Log) -> OffloadRules | None:
        """Only on the pool that the server said it has. Any other size is the user's what-if."""
        if self.deployment.is_what_if or not (log.server and log.server.num_blocks and self.history.ledger[EVICTED]):
            return None
        return fitting_tier(self.replayer, self.deployment, self.capacity.all)

    def _needs_more_room(self, analysis: Analysis) -> bool:
        """With no limit given, that is where the size that is enough is known to fit on no GPU."""
        cache = self.deployment.cache
        if cache.num_blocks is None:
            return bool(cache.block_bytes) and not cache.slots and self.capacity.enough > most_on_a_gpu(self.deployment)
        # No way gains where the loss is past, or shows only once the prompts are fixed.
        is_short = not cache.slots and self.capacity.all > cache.num_blocks
        return is_short and any(one.cause.kind == "eviction" and not one.is_hidden for one in analysis.findings)

    def _check_file_totals(self, log: Log) -> None:
        theirs = {given.file: given.reported_prompt_tokens for given in log.inputs if given.reported_prompt_tokens}
        reports, ours = self.history.reports if theirs else (), Counter[str]()
        for report in reports:
            ours[report.prompt.request.place.file] += report.prompt_tokens
        for place in (report.prompt.request.place for report in reports):
            if ours[place.file] > OTHER_LENGTH * theirs.get(place.file, math.inf):
                self._encoder.notes.add(_FEWER_SENT, place)

    def _settings(self) -> dict[str, Any]:
        deployment, cache = self.deployment, self.deployment.cache
        settings = {
            "cache_rules": cache.kind.release,
            "kv_groups": ",".join(map(str, cache.groups)),
            "block_size": cache.block_size,
            "num_blocks": cache.num_blocks,
            "block_bytes": cache.block_bytes,
            "max_num_seqs": cache.max_num_seqs,
            "max_num_batched_tokens": cache.max_num_batched_tokens,
            "step_ms": deployment.step_ms,
            "replicas": deployment.replicas,
            "router": deployment.router if deployment.replicas > 1 else None,
        }
        if tier := deployment.offload:
            backend = "lmcache" if tier.backend == "lmcache" else "native"
            settings |= {"offload_blocks": tier.blocks, "offload_chunk": tier.chunk}
            settings |= {"offload_disk": tier.has_disk, "offload_backend": backend}
        if rules := cache.slots:
            settings["slots"], settings["cache_ram"] = rules.count, -1 if rules.ram_mib is None else rules.ram_mib
            settings["kv_unified"] = rules.unified
            settings["slot_prompt_similarity"], settings["cache_reuse"] = rules.similarity, rules.reuse
        return settings

    def _cache_facts(self, analysis: Analysis) -> Iterator[str]:
        deployment, cache = self.deployment, self.deployment.cache
        yield f"{cache.kind.name} cache, by the rules of {cache.kind.release}"
        if rules := cache.slots:
            each = f" of {cache.fitting(cache.num_blocks):,} tokens" if cache.num_blocks else ""
            yield count(rules.count, "slot") + each + (" in one buffer" if rules.unified else "")
            ram = "an unlimited" if rules.ram_mib is None else f"{rules.ram_mib:,} MiB of" if rules.ram_mib else "no"
            yield f"{ram} RAM cache"
            yield f"similarity {rules.similarity:g}" + (f", --cache-reuse {rules.reuse}" if rules.reuse else "")
        else:
            pool = "unlimited blocks" if cache.num_blocks is None else count(cache.num_blocks, "block")
            memory = cache.num_blocks and self.capacity.sizes.bytes(cache.num_blocks)
            per_gpu = f", {memory_text(memory)} per GPU" if memory else ""
            yield f"{pool} of {count(cache.block_size, 'token')}{per_gpu}"
        if sizes := sorted({deployment.cache_at(one.replica, one.since).num_blocks or 0 for one in deployment.pools}):
            yield f"but each request meets the pool that its server had, of {sizes[0]:,} to {sizes[-1]:,} blocks"
        if (precision := deployment.precision) and cache.block_bytes:
            yield f"KV in {8 * precision.kv_bytes} bits"
            if precision.tensor_parallel_size > 1:
                yield f"over {precision.tensor_parallel_size} GPUs"
        if tier := deployment.offload:
            yield f"a CPU tier of {count(tier.blocks, 'block')}{', and a disk' if tier.has_disk else ''}"
        if cache.is_hybrid:
            yield f"groups {groups_text(cache.groups)}"
        if deployment.replicas > 1:
            yield f"each of {deployment.replicas} replicas, {deployment.router} router"
        if cache.num_blocks is not None and not rules:
            yield f"{analysis.evicted_blocks:,} evicted"

    def _schedule_facts(self, log: Log) -> Iterator[str]:
        cache, step_ms = self.deployment.cache, self.deployment.step_ms
        if step_ms:
            yield f"Requests arrive at their times, and a step takes {step_ms:g} ms"
        elif log.overlaps:
            yield "Requests overlap as their logged times say"
        else:
            yield f"One request at a time, in {'time' if log.by_time else 'file'} order"
        if cache.max_num_seqs and (step_ms or log.overlaps):
            yield f"at most {cache.max_num_seqs:,} at once"
        if cache.max_num_batched_tokens:
            yield f"{cache.max_num_batched_tokens:,} tokens a step"
