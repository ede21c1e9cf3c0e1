"""Which server a replay assumes: from the options, the model's config and the log's replies."""

import math
from typing import Literal

from msgspec.structs import replace

from engine.cache.groups import FULL, MAMBA, Groups, groups_text, parse_groups
from engine.cache.keys import blocks_for
from engine.cache.kinds import CACHE_KINDS, LLAMA_CPP, SGLANG_PASS_TOKENS, VLLM, CacheKind, Server
from engine.cache.spec import CacheSpec
from engine.defaults import DEFAULT_BLOCK_SIZE, DEFAULT_MODEL, MAX_NUM_BATCHED_TOKENS, MAX_NUM_SEQS
from engine.errors import UserError
from engine.events import OffloadRules, SlotRules
from engine.kv_shape import DTYPE_BYTES, Attention, KvShape, LatentAttention, Precision, State, load_shape
from inspector.config.inputs import block_size_for
from inspector.config.settings import OF_LLAMA, OF_OFFLOAD, OF_VLLM, ROUTERS, Settings, under
from inspector.logs.log import Log
from inspector.logs.request import Caveat
from inspector.predict.blocks.deployment import Deployment, SmallestBlock

_SLOT_OPTIONS = under(OF_LLAMA)
_BLOCK_OPTIONS = ("cache_memory", "kv_groups", "max_num_seqs", "max_num_batched_tokens", "tensor_parallel_size")
_SETS_A_CACHE = ("cache", "block_size", "num_blocks", "step_ms", *_BLOCK_OPTIONS)
_OVERLAP = "We know how vLLM schedules requests that overlap, and not how {} does, so the figures are estimates."
_NO_SERVER = (
    f"No server is named, so this is the embedded engine's cache, with blocks of {DEFAULT_BLOCK_SIZE}. "
    "For your server's, pass --cache or --model."
)
_SMALLEST_VLLM_BLOCK = 8
_LMCACHE_CHUNK = 256
# Hits show a larger block than the default once the chance that they only happen to be its multiples is below this.
_BY_CHANCE = 0.01


def choose_server(settings: Settings, log: Log | None) -> tuple[Deployment, list[Caveat]]:
    """With what the user should know of it."""
    caveats: list[Caveat] = []
    kind = _kind(settings, log, caveats)
    if unfit := settings.given(*(_BLOCK_OPTIONS if kind.has_slots else _SLOT_OPTIONS)):
        raise UserError(
            f"{unfit[0]} is no setting of llama-server. Its cache has --slots, --ctx-size and --cache-ram."
            if kind.has_slots
            else f"{unfit[0]} is a setting of llama-server. Pass --cache {LLAMA_CPP.name} with it."
        )
    shape = _shape(settings, kind, caveats)
    deployment = (_with_slots if kind.has_slots else _with_blocks)(settings, log, kind, shape, caveats)
    if settings.step_ms is not None:
        _check_steps(log, kind, caveats)
    # Replicas that the user asks for are a what-if, and take the place of those that the log shows.
    names = log.replica_names if log and settings.replicas in (None, len(log.replica_names)) else ()
    replicas = settings.replicas or len(names) or 1
    if settings.router and replicas == 1 and not settings.replica_field:
        raise UserError("--router needs --replicas 2 or more.")
    return replace(
        deployment,
        step_ms=settings.step_ms,
        offload=_offload(settings, log, deployment, caveats),
        is_type_known=not settings.server or bool(settings.given("dtype", "kv_cache_dtype")),
        has_trace_blocks=bool(log and log.trace_block_size),
        replicas=replicas,
        router=settings.router or ("logged" if names else ROUTERS[0]),
        replica_names=names,
    ), caveats


def _offload(settings: Settings, log: Log | None, deployment: Deployment, caveats: list[Caveat]) -> OffloadRules | None:
    cache, given = deployment.cache, settings.given(*under(OF_OFFLOAD))
    if not given:
        return None
    if cache.slots:
        raise UserError(f"{given[0]} is no setting of llama-server. Its second tier is --cache-ram.")
    blocks = settings.offload_blocks or (settings.offload_memory or 0) // ((cache.block_bytes or 1) * deployment.copies)
    if not (settings.offload_blocks or settings.offload_memory):
        raise UserError(f"{given[0]} needs the CPU tier's size. Pass --offload-memory or --offload-blocks.")
    backend: Literal["native", "hicache", "lmcache"] = "hicache" if cache.kind.server is Server.SGLANG else "native"
    if settings.offload_backend == "lmcache":
        backend = "lmcache"
    usual = (
        blocks_for(_LMCACHE_CHUNK, cache.block_size) * cache.block_size if backend == "lmcache" else cache.block_size
    )
    if (chunk := settings.offload_chunk or usual) % cache.block_size:
        raise UserError(f"--offload-chunk must be a multiple of the block size, {cache.block_size:,}.")
    if blocks * cache.block_size < chunk:
        raise UserError(f"The CPU tier is too small for one chunk of {chunk:,} tokens.")
    if backend != "native":
        name = "LMCache" if backend == "lmcache" else "HiCache"
        caveats.append(Caveat(f"Our model of {name} follows its source and was not run, so its hits are estimates."))
    elif cache.is_hybrid or settings.step_ms or (log and log.overlaps):
        text = "The tier is exact for full attention and one request at a time, so its hits are estimates here."
        caveats.append(Caveat(text))
    if cache.num_blocks is None:
        caveats.append(Caveat("With no limit on the GPU, a tier adds nothing. Pass its --num-blocks.", estimate=False))
    return OffloadRules(blocks, chunk, backend, settings.offload_disk)


def _kind(settings: Settings, log: Log | None, caveats: list[Caveat]) -> CacheKind:
    logged = CACHE_KINDS.get(log.own_server.cache or "") if log and log.own_server else None
    from_llama = logged is LLAMA_CPP
    if settings.cache is None and settings.given(*_SLOT_OPTIONS):
        return LLAMA_CPP
    if from_llama and not settings.given(*_SETS_A_CACHE):
        text = f"The log has llama-server's replies, so its cache is assumed. --cache {VLLM.name} replays it on vLLM's."
        caveats.append(Caveat(text, estimate=False))
        return LLAMA_CPP
    if logged and logged.server is Server.SGLANG and not settings.given("cache", "kv_groups"):
        return logged
    if logged and not (from_llama or settings.given("cache", *under(OF_VLLM))):
        return logged
    kind = CACHE_KINDS[settings.cache or VLLM.name]
    if from_llama and not kind.has_slots:
        text = f"The log has llama-server's replies, and its cache follows other rules. Pass --cache {LLAMA_CPP.name}."
        caveats.append(Caveat(text, estimate=False))
    return kind


def _shape(settings: Settings, kind: CacheKind, caveats: list[Caveat]) -> KvShape | None:
    """None where no model is named and no size depends on one, or where its config cannot be read."""
    sized_by = next(iter(in_memory := settings.given("cache_memory", "offload_memory")), None)
    sized_by = "--cache-ram" if kind.has_slots and settings.cache_ram != 0 else sized_by
    if not (settings.model or sized_by):
        if unused := settings.given("kv_cache_dtype", "tensor_parallel_size"):
            raise UserError(f"{unused[0]} sizes a model's cache. Pass that --model with it.")
        return None
    model = settings.model or settings.tokenizer or DEFAULT_MODEL
    if not (settings.model or settings.tokenizer):
        caveats.append(Caveat(f"{sized_by} is counted in the KV of {model}, which is small. Pass your --model.", False))
    try:
        shape = load_shape(model)
    except UserError as error:
        if in_memory:
            in_blocks = "--num-blocks" if settings.cache_memory is not None else "--offload-blocks"
            raise UserError(f"{error} Pass {in_blocks} in place of {in_memory[0]}.") from error
        if kind.has_slots:
            caveats.append(Caveat(f"{error} We assume full attention, and that the RAM cache never fills."))
        elif not settings.kv_groups:
            caveats.append(Caveat(f"{error} We assume full attention. Pass --kv-groups to say what it has."))
        return None
    if not (settings.kv_groups and settings.block_size and settings.cache_memory is None):
        caveats += (Caveat(f"{model} {doubt}. The figures are estimates.") for doubt in shape.doubts)
    if shape.groups != (FULL,) and not kind.scheduler_known:
        text = (
            f"{model} has the groups {groups_text(shape.groups)}. We do not know what {kind.release} keeps of such a "
            "model, and take every layer for full attention. The server probably hits less."
        )
        caveats.append(Caveat(text))
    return shape


def _kv_dtype(settings: Settings) -> str:
    return settings.kv_cache_dtype or (settings.server.kv_cache_dtype if settings.server else None) or "auto"


def _precision(settings: Settings, shape: KvShape) -> Precision:
    # Servers run in 16 bits, even a float32 checkpoint.
    model_bytes, asked = DTYPE_BYTES.get(settings.dtype, 2), _kv_dtype(settings)
    kv_bytes = (1 if shape.fp8 else model_bytes) if asked == "auto" else DTYPE_BYTES.get(asked, 1)
    gpus, scaled_latent = settings.tensor_parallel_size or 1, asked == "fp8_ds_mla"
    if (
        scaled_latent
        and settings.kv_cache_dtype
        and not any(isinstance(layer, LatentAttention) for layer in shape.layers)
    ):
        raise UserError("--kv-cache-dtype fp8_ds_mla is for latent attention, which this model lacks. Pass fp8.")
    for heads in {layer.kv_heads for layer in shape.layers if isinstance(layer, Attention)}:
        if heads % gpus and gpus % heads:
            raise UserError(f"--tensor-parallel-size {gpus} cannot share out this model's {heads} KV heads evenly.")
    return Precision(model_bytes, kv_bytes, scaled_latent, gpus)


def _with_blocks(
    settings: Settings, log: Log | None, kind: CacheKind, shape: KvShape | None, caveats: list[Caveat]
) -> Deployment:
    groups = shape.groups if shape and kind.scheduler_known else (FULL,)
    groups = parse_groups(settings.kv_groups) if settings.kv_groups is not None else groups
    if groups != (FULL,) and not kind.scheduler_known:
        raise UserError(f"--kv-groups follows the rules of {VLLM.release}. Leave out --cache {kind.name}.")
    # The limits shape a hybrid's blocks and a busy server's steps. Otherwise they would change nothing.
    limited = kind.scheduler_known and (groups != (FULL,) or settings.step_ms is not None)
    step_tokens = MAX_NUM_BATCHED_TOKENS if limited else None
    if kind.stores_after_pass and settings.step_ms is not None:
        step_tokens = SGLANG_PASS_TOKENS
    spec = CacheSpec(
        _block_size(settings, log, kind, groups, shape, caveats),
        settings.num_blocks,
        kind,
        groups,
        settings.max_num_seqs or (MAX_NUM_SEQS if limited else None),
        settings.max_num_batched_tokens or step_tokens,
    )
    if shape is None:
        return Deployment(spec, precision=Precision(kv_bytes=1) if _kv_dtype(settings).startswith("fp8") else None)
    precision = _precision(settings, shape)
    block_bytes = shape.block_bytes(spec.block_size, precision, groups)
    spec = replace(spec, block_bytes=block_bytes)
    if settings.cache_memory is not None:
        spec = replace(spec, num_blocks=settings.cache_memory // block_bytes - kind.reserved_blocks)
        if settings.cache_memory // block_bytes <= kind.reserved_blocks:
            raise UserError(f"--cache-memory is too small: one block takes {block_bytes / 2**10:,.0f} KiB.")
    smallest = _smallest_block(spec, shape, precision) if spec.has_states else None
    # With latent attention, all GPUs have the same KV.
    copies = 1 if any(isinstance(layer, LatentAttention) for layer in shape.layers) else precision.tensor_parallel_size
    return Deployment(spec, precision=precision, smallest_block=smallest, copies=copies)


def _smallest_block(spec: CacheSpec, shape: KvShape, precision: Precision) -> SmallestBlock:
    layers = tuple(replace(one, recurrent_bytes=2) if isinstance(one, State) else one for one in shape.layers)
    halved, wide = KvShape(layers), replace(precision, kv_bytes=max(precision.kv_bytes, 2))
    changes = {
        "pass --mamba-ssm-cache-dtype float16": halved.state_bytes(precision) < shape.state_bytes(precision),
        "keep the KV cache in 16 bits (which halves the tokens that fit)": wide != precision,
        "leave out --block-size": spec.block_size > shape.block_size(VLLM.block_size, precision),
    }
    size = halved.block_size(1, wide)
    helping = tuple(change for change, helps in changes.items() if helps)
    return SmallestBlock(size, halved.block_bytes(size, wide, spec.groups), helping)


def assumed_block_size(settings: Settings, log: Log | None, kind: CacheKind) -> tuple[int, str]:
    """For when no option or trace gives it; and where it comes from, as a sentence for the report."""
    logged = log.own_server if log else None
    is_of_this_kind = logged is None or CACHE_KINDS.get(logged.cache or kind.name, kind).server is kind.server
    if logged and logged.block_size and is_of_this_kind:
        default, why = logged.block_size, "The block size is the default of the release that the replies name."
    elif kind is not VLLM or settings.given("cache", "model", "kv_groups"):
        default, why = kind.block_size, f"The block size is the default of {kind.release}. --block-size sets another."
    else:
        default, why = DEFAULT_BLOCK_SIZE, _NO_SERVER
    hits = log.representatives.reported_hits if log and is_of_this_kind else ()
    # The largest power of two that divides every hit. A smaller block than vLLM offers means another kind of cache.
    divisor = (common := math.gcd(*hits)) & -common
    if divisor < min(default, _SMALLEST_VLLM_BLOCK) or divisor == default:
        return default, why
    if divisor > default and (default / divisor) ** len(hits) > _BY_CHANCE:
        return default, why
    return divisor, "The block size is the one that the server's counts show."


def _block_size(
    settings: Settings, log: Log | None, kind: CacheKind, groups: Groups, shape: KvShape | None, caveats: list[Caveat]
) -> int:
    assumed, trace = assumed_block_size(settings, log, kind)[0], log.trace_block_size if log else None
    asked = block_size_for(settings, log, assumed)
    if groups == (FULL,) or (settings.block_size and settings.kv_groups):
        return asked
    size = settings.block_size or assumed
    if MAMBA in groups and shape and MAMBA in shape.groups:
        # A size that holds a state is taken for the one in the server's start-up log.
        if size < shape.state_tokens(precision := _precision(settings, shape)):
            size = shape.block_size(size, precision)
        if settings.block_size not in (None, size):
            text = (
                f"vLLM raises --block-size {settings.block_size} to {size:,}, so that a block can hold a Mamba state."
            )
            caveats.append(Caveat(text, estimate=False))
    elif MAMBA in groups:
        raise UserError("A Mamba state sets the block size. Pass the --block-size of vLLM's start-up log, or --model.")
    if trace and size % trace:
        caveats.append(
            Caveat(f"vLLM would use blocks of {size:,}, but the trace can only tell multiples of {trace:,}.")
        )
        return blocks_for(size, trace) * trace
    return size


def _with_slots(
    settings: Settings, log: Log | None, kind: CacheKind, shape: KvShape | None, caveats: list[Caveat]
) -> Deployment:
    if log and log.trace_block_size:
        raise UserError("llama-server reuses single tokens, which a hash trace cannot tell. Pass another --cache.")
    if settings.block_size not in (None, 1):
        raise UserError("llama-server has no blocks: it reuses single tokens. Leave out --block-size.")
    if settings.num_blocks and settings.ctx_size:
        raise UserError("--num-blocks and --ctx-size both set the slots' tokens. Pass one.")
    given = {
        "count": settings.slots,
        "unified": settings.slots is None,
        "ram_mib": settings.cache_ram,
        "similarity": settings.slot_prompt_similarity,
        "reuse": settings.cache_reuse,
        "layers": len(shape.layers) if shape else None,
    }
    rules = replace(SlotRules(), **{name: value for name, value in given.items() if value is not None})
    if settings.cache_ram == -1:
        rules = replace(rules, ram_mib=None)
    if log and any(request.salt for request in log.representatives):
        text = "llama-server ignores cache_salt: requests with different salts reuse each other's tokens."
        caveats.append(Caveat(text, estimate=False))
    if log and log.overlaps:
        caveats.append(Caveat(_OVERLAP.format(kind.release)))
    precision = _precision(settings, shape) if shape else None
    token_bytes = shape.block_bytes(1, precision, (FULL,)) if shape and precision else None
    spec = CacheSpec(1, settings.ctx_size or settings.num_blocks, kind, block_bytes=token_bytes, slots=rules)
    return Deployment(spec, precision=precision)


def _check_steps(log: Log | None, kind: CacheKind, caveats: list[Caveat]) -> None:
    if log is None or not log.by_time:
        raise UserError("--step-ms needs a log with timestamps, to tell when each request arrives.")
    if not kind.scheduler_known:
        caveats.append(Caveat(_OVERLAP.format(kind.release)))
    unknown = sum(
        number for one, number in log.representatives.counted() if one.output is None and one.output_length is None
    )
    if 2 * unknown > len(log.requests):
        text = (
            f"{unknown:,} of {len(log.requests):,} requests have no logged reply or count of its tokens, so they end "
            "with their first token here. On the server they held their blocks for longer."
        )
        caveats.append(Caveat(text))
