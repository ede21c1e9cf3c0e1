"""A real llama-server, on a model that has the default tokenizer and always answers with one word."""

import json
import socket
import subprocess
from contextlib import contextmanager, suppress
from urllib.request import urlopen

import gguf
import numpy as np

from tests.servers import wait_for

WIDTH = 32


def write_model(path, tokenizer):
    backend = json.loads(tokenizer.spec.backend)
    vocabulary, special = backend["model"]["vocab"], {token["id"] for token in backend["added_tokens"]}
    tokens, writer = sorted(vocabulary, key=vocabulary.get), gguf.GGUFWriter(path, "llama")
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if at in special else gguf.TokenType.NORMAL for at in range(len(tokens))]
    )
    writer.add_token_merges([" ".join(pair) for pair in backend["model"]["merges"]])
    writer.add_add_bos_token(False)
    writer.add_bos_token_id(vocabulary["<|im_start|>"])
    writer.add_eos_token_id(vocabulary["<|im_end|>"])
    writer.add_chat_template(tokenizer.spec.chat_templates["default"])
    # The layer adds nothing, so the one row of the output that is not zero always wins.
    output = np.zeros((len(tokens), WIDTH), np.float32)
    output[vocabulary["Ġyes"]] = 1
    tensors = {"token_embd": np.ones_like(output), "output": output}
    tensors |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), np.ones(WIDTH, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        tensors[f"blk.0.{name}"] = np.zeros((WIDTH, WIDTH), np.float32)
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def llama_server(model, *options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = ["llama-server", "-m", model, "--host", "127.0.0.1", "--port", port, "-t", 1, "--offline", *options]
    with subprocess.Popen(list(map(str, words)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:

        def is_ready():
            assert process.poll() is None
            with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                return True

        try:
            wait_for(is_ready)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
