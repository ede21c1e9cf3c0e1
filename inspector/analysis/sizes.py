"""What makes each kind of cache larger, and how such a size is written: in its own unit, in GiB, and as a flag."""

import math

from msgspec import Struct

from engine.cache.kinds import MOST_SLOTS
from inspector.predict.blocks.deployment import Deployment
from inspector.runtime.wording import count

_MIB, _GIB = 2**20, 2**30


class Blocks(Struct, frozen=True):
    """A size is the blocks of one replica. None is no limit."""

    deployment: Deployment
    # The tokens of the longest request.
    longest: int

    unit = "blocks"

    @property
    def proviso(self) -> str:
        """llama-server's settings work together, so a finding's fix can pass the ceiling of one of them."""
        return ", with the other settings as they are" if self.deployment.cache.slots else ""

    @property
    def now(self) -> int | None:
        return self.deployment.cache.num_blocks

    @property
    def least(self) -> int:
        return self.deployment.cache.blocks_needed(self.longest)

    def at(self, size: int | None) -> Deployment:
        return self.deployment.with_blocks(size)

    def blocks(self, size: int) -> int:
        return size

    def bytes(self, size: int) -> int | None:
        """On one GPU, where the model is known."""
        cache = self.deployment.cache
        return cache.block_bytes and (self.blocks(size) + cache.kind.reserved_blocks) * cache.block_bytes

    def text(self, size: int) -> str:
        cache, memory = self.deployment.cache, self.bytes(size)
        # A hybrid model's blocks are shared out among its groups, so they stand for no fixed number of tokens.
        facts = [] if cache.is_hybrid else [count(size * cache.block_size, "token")]
        facts += [f"{memory_text(memory)} per GPU{assumed_type(self.deployment)}"] if memory else []
        return count(size, "block") + (f" ({', '.join(facts)})" if facts else "")

    def flag(self, size: int) -> str:
        """The server's own. Where a block's bytes are not certain, vLLM is given the number of blocks."""
        cache, memory = self.deployment.cache, self.bytes(size)
        tokens, reserved = size * cache.block_size, cache.kind.reserved_blocks
        if "{bytes}" not in cache.kind.size_flag or (memory and self.deployment.is_type_known):
            return cache.kind.size_flag.format(bytes=memory, tokens=tokens)
        if not self.deployment.has_trace_blocks:
            return f"--num-gpu-blocks-override {size + reserved}"
        # The server's block size is unknown, and a number of blocks means nothing without one.
        each = cache.block_size if cache.has_states else math.gcd(cache.block_size, cache.kind.block_size)
        return f"--block-size {each} --num-gpu-blocks-override {tokens // each + reserved}"

    def as_json(self, size: int) -> dict[str, float]:
        memory = self.bytes(size)
        return {"num_blocks": self.blocks(size)} | ({"gib": round(memory / _GIB, 6)} if memory else {})


class Slots(Blocks, frozen=True):
    """For llama-server without a RAM cache, a size is its number of slots."""

    unit = "slots"

    @property
    def now(self) -> int | None:
        return rules.count if (rules := self.deployment.cache.slots) else None

    @property
    def least(self) -> int:
        return 1

    def at(self, size: int | None) -> Deployment:
        return self.deployment.with_slot_count(min(size or MOST_SLOTS, MOST_SLOTS))

    def blocks(self, size: int) -> int:
        return self.at(size).cache.num_blocks or size * self.longest

    def text(self, size: int) -> str:
        memory = self.bytes(size)
        return count(size, "slot") + (f" ({memory_text(memory)})" if memory else "")

    def flag(self, size: int) -> str:
        # The slots share out the context, so it has to grow with them.
        context = self.at(size).cache.num_blocks
        each = " (and a --ctx-size that gives each slot what one has now)" if size > 1 else ""
        return f"--parallel {size}" + (f" --ctx-size {context}" if context else each)

    def as_json(self, size: int) -> dict[str, float]:
        return super().as_json(size) | {"slots": size}


class Ram(Blocks, frozen=True):
    """For llama-server with a RAM cache, a size is that cache's MiB."""

    unit = "MiB"

    @property
    def now(self) -> int | None:
        return rules.ram_mib if (rules := self.deployment.cache.slots) else None

    @property
    def least(self) -> int:
        return max(self.longest * (self.deployment.cache.block_bytes or 0) // _MIB, 1)

    def at(self, size: int | None) -> Deployment:
        return self.deployment.with_slots(ram_mib=size)

    def blocks(self, size: int) -> int:
        return size * _MIB // (self.deployment.cache.block_bytes or 1)

    def bytes(self, size: int) -> int:
        return size * _MIB

    def text(self, size: int) -> str:
        return f"{memory_text(size * _MIB)} of RAM cache"

    def flag(self, size: int) -> str:
        return f"--cache-ram {size}"

    def as_json(self, size: int) -> dict[str, float]:
        return super().as_json(size) | {"cache_ram_mib": size}


def sizes_of(deployment: Deployment, longest: int) -> Blocks:
    cache = deployment.cache
    kind = Blocks if cache.slots is None else Ram if cache.slots.ram_mib != 0 and cache.block_bytes else Slots
    return kind(deployment, longest)


def assumed_type(deployment: Deployment) -> str:
    """To follow an amount of memory."""
    return "" if deployment.is_type_known else f" in {8 * deployment.kv_bytes} bits"


def memory_text(size: int) -> str:
    amount, unit = (size / _GIB, "GiB") if size >= _GIB / 10 else (size / _MIB, "MiB")
    return f"{amount:,.0f} {unit}" if amount >= 100 else f"{amount:.3g} {unit}"
