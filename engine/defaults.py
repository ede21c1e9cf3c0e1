"""Apart from `config`, so that `--help` can name them without loading it."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The embedded engine's.
DEFAULT_BLOCK_SIZE = 16
DTYPES = ("auto", "float32", "bfloat16", "float16")
ATTENTIONS = ("gather", "flex")
KV_CACHE_DTYPES = ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla")
# vLLM 0.35's own. It takes larger steps on a GPU of 70 GB or more.
MAX_NUM_SEQS = 256
MAX_NUM_BATCHED_TOKENS = 2048

# Here, and not read from the metadata, as either of two projects may have installed these files.
VERSION = "0.1.0"
