"""Apart from `config`, so that `--help` can name them without loading it."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_BLOCK_SIZE = 16
DTYPES = ("auto", "float32", "bfloat16", "float16")
