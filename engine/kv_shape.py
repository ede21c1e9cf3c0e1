"""How much KV a model keeps for a token, from its config.

Run as a child process, it prints that as JSON. A config.json leaves out what equals its class's defaults, so only
transformers can read one, and that imports torch.
"""

import json
import sys
from typing import Any

import msgspec
from msgspec import Struct

from engine.errors import UserError, first_line
from engine.helper import ask_helper, run_helper

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


class KvShape(Struct, frozen=True):
    layers: int
    kv_heads: int
    head_size: int
    # Keys and values; 1 for latent attention, which keeps one vector for both.
    tensors: int = 2
    # Whether some layers keep only a window or a fixed state.
    hybrid: bool = False

    def block_bytes(self, block_size: int, item_bytes: int) -> int:
        return self.layers * self.tensors * block_size * self.kv_heads * self.head_size * item_bytes


def shape_of(config: Any) -> KvShape:
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    layers = sum("attention" in kind and "linear" not in kind for kind in kinds)
    hybrid = len(set(kinds)) > 1
    if rank := getattr(config, "kv_lora_rank", None):
        return KvShape(layers, 1, rank + config.qk_rope_head_dim, 1, hybrid)
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or (1 if getattr(config, "multi_query", False) else heads)
    return KvShape(layers, kv_heads, getattr(config, "head_dim", None) or config.hidden_size // heads, 2, hybrid)


def load_shape(model: str) -> KvShape:
    return msgspec.json.decode(ask_helper("engine.kv_shape", model), type=KvShape)


def _resolve(model: str) -> bytes:
    from engine.hub import fetch_text_files

    folder = fetch_text_files(model)
    import transformers

    transformers.logging.set_verbosity_error()
    try:
        raw = json.loads((folder / "config.json").read_bytes())
        if raw.get("model_type") in transformers.CONFIG_MAPPING:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
        else:
            config = transformers.PreTrainedConfig(**raw.get("text_config", raw))
        shape = shape_of(config)
        if not shape.block_bytes(1, 1):
            raise ValueError("it has no attention layers")
    except Exception as error:  # any field may be absent, or of any type
        raise UserError(
            f"Cannot size the KV of {model} from its config ({first_line(error)}). Pass --num-blocks."
        ) from error
    return msgspec.json.encode(shape)


if __name__ == "__main__":
    sys.exit(run_helper(_resolve))
