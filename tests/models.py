"""Tiny random models of each family."""

import os

import tokenizers
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from engine.model.device import pick_device
from engine.text.tokenizer import Tokenizer, TokenizerSpec

# `make gpu-check` sets it.
CHECKED_DEVICE = os.environ.get("PREFIX_INSPECT_TEST_DEVICE")
DEVICE = pick_device(CHECKED_DEVICE or "cpu")
VOCAB = 211
_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 64}
_WINDOW = {"sliding_window": 11}
FAMILIES = {
    "llama": _GROUPED,
    "qwen2": _GROUPED,
    "qwen3": {**_GROUPED, **_WINDOW, "head_dim": 16, "use_sliding_window": True, "max_window_layers": 1},
    "mistral": {**_GROUPED, **_WINDOW},
    "gemma": {**_GROUPED, "head_dim": 16},
    "gemma2": {**_GROUPED, **_WINDOW, "head_dim": 16, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 9},
    "gemma3_text": {**_GROUPED, **_WINDOW, "head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {**_GROUPED, **_WINDOW},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"intermediate_size": 64},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.2},
}


def tiny_config(family, **overrides):
    common = {
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        # The usual 0.02 makes attention nearly uniform, and a wrong mask or position nearly invisible.
        "initializer_range": 0.2,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return AutoConfig.for_model(family, **{**common, **FAMILIES.get(family, {}), **overrides})


def save_tiny(family, folder, **overrides):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(tiny_config(family, **overrides)).save_pretrained(folder)
    return str(folder)


def load_stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def no_tokenizer():
    """It shows each token as its number, and needs no download."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    return Tokenizer("none", TokenizerSpec(backend.to_str(), {}, {}, None))
