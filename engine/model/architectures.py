"""Which models give right logits on paged attention.

An allowlist, because many others run without an error and are wrong. Each entry has a parity test.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from transformers import PreTrainedConfig

from engine.errors import UserError

SUPPORTED = (
    "gemma",
    "gemma2",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "llama",
    "mistral",
    "opt",
    "phi3",
    "qwen2",
    "qwen3",
)
# Their activations pass the largest float16, so vLLM refuses that type for them.
OVERFLOW_IN_FLOAT16 = ("gemma2", "gemma3_text")
# These rotate a position the same way however long the sequence is, so a cached key stays valid.
FIXED_ROPE = ("default", "linear", "llama3", "yarn")

_WAY_OUT = "Pass another --model; `analyze` without --engine needs only the tokenizer, and works with this one."


def check_model_type(name: str, model_type: object) -> None:
    if model_type not in SUPPORTED:
        raise UserError(
            f"{name} has the architecture '{model_type}', which the engine does not run: it could give wrong "
            f"logits without an error. Supported: {', '.join(SUPPORTED)}. {_WAY_OUT}"
        )


def check_config(name: str, config: PreTrainedConfig) -> None:
    check_model_type(name, config.model_type)
    for rope_type in _rope_types(getattr(config, "rope_parameters", None) or {}):
        if rope_type not in FIXED_ROPE:
            raise UserError(
                f"{name} uses '{rope_type}' RoPE. The engine runs only kinds whose rotation does not depend on "
                f"the sequence's length ({', '.join(FIXED_ROPE)}), as cached keys would go stale. {_WAY_OUT}"
            )
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        raise UserError(f"{name} attends in both directions, so its prefixes cannot be cached. {_WAY_OUT}")
    if getattr(config, "quantization_config", None):
        raise UserError(f"{name} is quantized, which the engine does not run. {_WAY_OUT}")


def _rope_types(parameters: Mapping[str, Any]) -> Iterator[str]:
    """Gemma 3 nests one set of parameters for each kind of layer."""
    yield parameters.get("rope_type", "default")
    for value in parameters.values():
        if isinstance(value, Mapping):
            yield from _rope_types(value)
