"""Reads a `KvShape` from a model's config.

A config.json leaves out what equals its class's defaults, so most need transformers. Importing it is slow, so
`load_shape` runs this as a child process.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec

from engine.cache.groups import FULL, Group, Keeps
from engine.errors import UserError, first_line
from engine.helper import run_helper
from engine.kv_shape import DTYPE_BYTES, Attention, KvShape, LatentAttention, Layer, Precision, SavedShape, State
from engine.optional import is_installed, require
from engine.saved import stamps

_FULL = ("full_attention", "attention", "indexed_attention", "deepseek_sparse_attention")
_RECURRENT = ("linear_attention", "mamba", "conv")
_WITHOUT_CACHE = ("mlp", "moe")
# Their configs state all that sizes the cache, so the light install reads them without transformers.
_PLAIN_TYPES = ("llama", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
# Real models have under 200.
_MOST_LAYERS = 10_000
# A gated delta-net's kernel works through a prompt in pieces of this many tokens.
_DELTA_NET_STEP = 64


def shape_of(config: Any) -> KvShape:
    kinds, doubts = _layer_kinds(config), dict[str, None]()
    with_cache = kinds[: len(kinds) - (_first(config, "num_kv_shared_layers") or 0)]
    # Only some configs differ by layer, and only those can be asked for one.
    by_layer = config.per_layer_config if _first(config, "is_heterogeneous") else [config] * len(with_cache)
    layers = tuple(layer for at, kind in enumerate(with_cache) for layer in _layers(kind, by_layer[at], doubts))
    if not layers:
        raise ValueError("it has no layer with a cache")
    if len({layer.token_bytes(Precision()) for layer in layers if not isinstance(layer, State)}) > 1:
        doubt = "has layers of unequal KV sizes. vLLM gives their groups unequal block sizes, and we give them one"
        doubts[doubt] = None
    return KvShape(layers, doubts=tuple(doubts))


def _first(config: Any, *names: str) -> Any:
    """Families spell the same thing in several ways."""
    return next((value for name in names if (value := getattr(config, name, None))), None)


def _layer_kinds(config: Any) -> list[str]:
    if kinds := _first(config, "layer_types", "layers_block_type"):
        return list(kinds)
    # The classes that transformers knows turn the rest into `layer_types` themselves.
    if pattern := _first(config, "hybrid_override_pattern"):
        return [{"M": "mamba", "*": "attention"}.get(letter, "mlp") for letter in pattern]
    numbers = range(1, config.num_hidden_layers + 1)
    if every := _first(config, "full_attention_interval"):
        return ["linear_attention" if number % every else "full_attention" for number in numbers]
    if not _first(config, "sliding_window") or getattr(config, "use_sliding_window", True) is False:
        return ["full_attention" for _ in numbers]
    every = _first(config, "sliding_window_pattern")
    return ["full_attention" if every and not number % every else "sliding_attention" for number in numbers]


def _layers(kind: str, config: Any, doubts: dict[str, None]) -> Iterator[Layer]:
    if kind == "sliding_attention":
        window = _first(config, "sliding_window", "attention_window_size")
        # A window that spans the whole context never drops a token.
        spans_all = window >= (_first(config, "max_position_embeddings") or sys.maxsize)
        yield _attention(FULL if spans_all else Group(Keeps.WINDOW, window), config)
    elif kind not in (*_RECURRENT, *_WITHOUT_CACHE):
        if kind not in (*_FULL, "hybrid"):
            doubts[f"has {kind} layers, which we take for full attention"] = None
        yield _attention(FULL, config)
    if kind in (*_RECURRENT, "hybrid"):
        if (state := _state(config)) is None:
            doubts["has recurrent layers whose state we cannot size, so its block size is a guess"] = None
        yield state or State(0, 0)


def _attention(group: Group, config: Any) -> Layer:
    if rank := _first(config, "kv_lora_rank"):
        return LatentAttention(group, rank, config.qk_rope_head_dim, _first(config, "index_head_dim") or 0)
    heads = config.num_attention_heads
    kv_heads = _first(config, "num_key_value_heads") or (1 if _first(config, "multi_query") else heads)
    return Attention(group, kv_heads, _first(config, "head_dim", "attention_head_dim") or config.hidden_size // heads)


def _state(config: Any) -> State | None:
    recurrent_bytes = DTYPE_BYTES.get(_first(config, "mamba_ssm_dtype", "mamba_ssm_cache_dtype"))
    if value_heads := _first(config, "linear_num_value_heads"):
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        values = value_heads * config.linear_value_head_dim
        convolution = (2 * keys + values) * (config.linear_conv_kernel_dim - 1)
        return State(convolution, values * config.linear_key_head_dim, recurrent_bytes, _DELTA_NET_STEP)
    heads = _first(config, "mamba_n_heads", "mamba_num_heads", "n_mamba_heads", "num_heads")
    head_size = _first(config, "mamba_d_head", "mamba_head_dim", "mamba_headdim", "head_dim")
    groups = _first(config, "mamba_n_groups", "mamba_ngroups", "n_groups")
    size = _first(config, "mamba_d_state", "ssm_state_size", "state_size")
    width = _first(config, "mamba_d_conv", "conv_kernel")
    if not (heads and head_size and groups and size and width):
        return None
    return State((heads * head_size + 2 * groups * size) * (width - 1), heads * head_size * size, recurrent_bytes)


def _asks_for_fp8(quantization: dict[str, Any]) -> bool:
    """In the words of NVIDIA's ModelOpt, or of compressed-tensors."""
    given = quantization.get("quantization") or quantization
    scheme = given.get("kv_cache_scheme") or given.get("kv_cache_quant_algo")
    return scheme.get("num_bits") == 8 if isinstance(scheme, dict) else str(scheme).lower() == "fp8"


def _config(model: str, folder: Path, raw: dict[str, Any]) -> tuple[Any, bool]:
    """With whether its kind is a known one."""
    is_plain = raw.get("model_type") in _PLAIN_TYPES and not raw.get("use_sliding_window")
    if is_plain and not is_installed("transformers"):
        return SimpleNamespace(**raw | {"use_sliding_window": False}), True
    require(f"The config of {model}", "transformers")
    import transformers

    transformers.logging.set_verbosity_error()
    if raw.get("model_type") in transformers.CONFIG_MAPPING:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config(), True
    return transformers.PreTrainedConfig(**raw.get("text_config", raw)), False


def _resolve(model: str) -> bytes:
    from engine.hub import fetch_config

    path = fetch_config(model).absolute()
    try:
        raw = json.loads(path.read_bytes())
        # transformers makes a list with an entry for each.
        if any((part.get("num_hidden_layers") or 0) > _MOST_LAYERS for part in (raw, raw.get("text_config") or {})):
            raise ValueError(f"it gives more than {_MOST_LAYERS:,} layers")
        config, known = _config(model, path.parent, raw)
        shape = shape_of(config)
        doubts = () if known else ("is of a kind that transformers does not know, so we may have misread its layers",)
        shape = KvShape(shape.layers, _asks_for_fp8(raw.get("quantization_config") or {}), shape.doubts + doubts)
        answer = msgspec.msgpack.encode(SavedShape(shape, sources=stamps([path])))
        # A field of the wrong type shows here, and not in the parent.
        if msgspec.msgpack.decode(answer, type=SavedShape).shape.block_bytes(1, Precision()) <= 0:
            raise ValueError("it gives no size for its layers")
    except UserError:
        raise
    except Exception as error:  # any field may be absent, or of any type
        raise UserError(f"Cannot read the layers of {model} from its config ({first_line(error)[:120]}).") from error
    return answer


if __name__ == "__main__":
    sys.exit(run_helper(_resolve))
