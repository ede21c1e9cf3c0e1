"""From an amount of memory to a number of blocks."""

from engine.cache.kinds import CacheKind
from engine.errors import UserError
from engine.kv_shape import DTYPE_BYTES, load_shape


def blocks_in(memory: int, model: str, dtype: str, block_size: int, kind: CacheKind) -> tuple[int, list[str]]:
    """Usable blocks, and warnings."""
    shape = load_shape(model)
    # Servers keep KV in 16 bits, even for a float32 checkpoint.
    block_bytes = shape.block_bytes(block_size, DTYPE_BYTES.get(dtype, 2))
    num_blocks = memory // block_bytes - kind.reserved_blocks
    if num_blocks < 1:
        raise UserError(f"--cache-memory is too small: one block of {model} takes {block_bytes / 2**10:,.0f} KiB.")
    hybrid = (
        f"{model} mixes kinds of layers. The pool is sized as if each attention layer kept every token, and no "
        "other layer anything, so the server's will differ. Pass its --num-blocks if you know it."
    )
    return num_blocks, [hybrid] if shape.hybrid else []
