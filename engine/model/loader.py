"""From a model's name to a runner. Whatever can be refused is refused before the weights download."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from engine import events as ev
from engine.config import EngineConfig
from engine.errors import UserError, first_line
from engine.hub import fetch_text_files, fetch_weights
from engine.model.architectures import check_config, check_model_type
from engine.model.attention import ATTENTION_NAME
from engine.model.device import free_memory, pick_device, pick_dtype
from engine.model.flex import check_flex
from engine.model.runner import ModelRunner


def load_runner(config: EngineConfig, report: Callable[[ev.Loading], None] = lambda _: None) -> ModelRunner:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if config.spare_a_core:
        torch.set_num_threads(max(torch.get_num_threads() - 1, 1))
    device = pick_device(config.device)
    if config.attention == "flex":
        check_flex(device, config.block_size)
    outline = _without_weights(config.model, fetch_text_files(config.model))
    dtype = pick_dtype(config.dtype, device, outline.config.model_type)
    _check_weights_fit(config.model, outline.num_parameters(), dtype, device)
    folder = fetch_weights(config.model, lambda done, total: report(ev.Loading("Downloading", done, total)))
    report(ev.Loading("Loading the weights"))
    from_pretrained: Callable[..., Any] = transformers.AutoModelForCausalLM.from_pretrained
    try:
        model, loaded = from_pretrained(
            folder,
            dtype=dtype,
            attn_implementation=ATTENTION_NAME,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        model.to(device)
    except Exception as error:  # a damaged file, a wrong shape or too little memory, each with its own class
        raise UserError(
            f"Cannot load the weights of {config.model} on {device}: {first_line(error)}. "
            f"If the files in {folder} are damaged, fetch them again; if memory is short, pass a smaller --model."
        ) from error
    # transformers fills what is missing with random numbers.
    if missing := sorted(loaded["missing_keys"]):
        raise UserError(f"{config.model} has no weights for {missing[0]}. Pass a causal language model.")
    report(ev.Loading("Warming up"))
    runner = ModelRunner(model.eval(), config)
    runner.start()
    return runner


def _without_weights(name: str, folder: Path) -> transformers.PreTrainedModel:
    """The model as its config describes it, on a device that has no memory. Refuses one that the engine cannot run."""
    try:
        # From the raw file first, so that a type that transformers does not know is refused by name too.
        check_model_type(name, json.loads((folder / "config.json").read_bytes())["model_type"])
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        check_config(name, config)
        with torch.device("meta"):
            model: transformers.PreTrainedModel = transformers.AutoModelForCausalLM.from_config(
                config, trust_remote_code=False, attn_implementation=ATTENTION_NAME
            )
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"{name} has no usable config.json ({first_line(error)}). Pass a transformers model's name or folder."
        ) from error
    return model


def _check_weights_fit(name: str, parameters: int, dtype: torch.dtype, device: torch.device) -> None:
    needed, free = parameters * dtype.itemsize, free_memory(device)
    if needed < free:
        return
    ways_out = [f"a --model with under {free // dtype.itemsize // 10**6:,} million parameters"]
    if 2 * parameters < free:
        half = "float16" if pick_dtype("auto", device) == torch.float16 else "bfloat16"
        ways_out.append(f"--dtype {half}, in which this one takes {2 * parameters / 2**30:,.1f} GiB")
    if device.type != "cpu":
        ways_out.append("another --device")
    raise UserError(
        f"The weights of {name} take {needed / 2**30:,.1f} GiB in {str(dtype).removeprefix('torch.')}, "
        f"and {device} has {free / 2**30:,.1f} GiB free. Pass {', or '.join(ways_out)}."
    )
