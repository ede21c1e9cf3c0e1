"""The table of options that describe a log and its cache. The commands and the Python API both take them from here.

`--help` reads it, so it imports nothing heavy.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple

from engine.cache.kinds import CACHE_KINDS, MOST_SLOTS, VLLM
from engine.defaults import (
    DEFAULT_BLOCK_SIZE,
    DEFAULT_MODEL,
    DTYPES,
    KV_CACHE_DTYPES,
    MAX_NUM_BATCHED_TOKENS,
    MAX_NUM_SEQS,
)
from engine.errors import UserError, check_choice
from inspector.logs.errors import is_path
from inspector.logs.format_names import TITLES

if TYPE_CHECKING:
    from inspector.logs.server_facts import ServerFacts

HOSTED_CACHES = ("anthropic", "openai", "deepseek")
ROUTERS = ("round-robin", "sticky", "prefix")
# The headings of `--help`.
LOG, MODEL, CACHE, OF_VLLM, OF_LLAMA, OF_OFFLOAD, OF_REPLICAS, OUTPUT = (
    "Log",
    "Model",
    "Cache",
    "vLLM",
    "llama.cpp",
    "Offloading",
    "Replicas",
    "Output",
)
_CACHES = (*CACHE_KINDS, *HOSTED_CACHES)
_MOST = 2**31


class Option(NamedTuple):
    heading: str
    metavar: str
    help: str
    choices: Sequence[str] = ()
    # For a number: its least and greatest value. It is whole if the greatest is an int.
    range: tuple[float, float] | None = None
    # Whether giving it says that the log is of a server of the user's own.
    is_of_a_server: bool = False


def _option(heading: str, metavar: str, help: str, default: Any = None, **more: Any) -> Any:
    return field(default=default, metadata={"option": Option(heading, metavar, help, **more)})


def _number(heading: str, help: str, least: float = 1, most: float = _MOST, metavar: str = "N") -> Any:
    return _option(heading, metavar, help, range=(least, most), is_of_a_server=True)


@dataclass(frozen=True, kw_only=True)
class Settings:
    format: str | None = _option(LOG, "NAME", f"{', '.join(TITLES)}.  [default: detected]", choices=tuple(TITLES))
    field: str | None = _option(LOG, "PATH", "Where the request is in each record, as in event.payload.")
    tenant_field: str | None = _option(LOG, "PATH", "Partition the cache by this field, as in user.")
    since: str | None = _option(LOG, "WHEN", "Leave out calls before this date, time or age, as in 7d or 12h.")

    model: str | None = _option(
        MODEL, "NAME", f"A hub name or a folder.  [default: {DEFAULT_MODEL}]", is_of_a_server=True
    )
    tokenizer: str | None = _option(MODEL, "NAME", "A hub name, folder or file, in place of the model's.")
    chat_template: str | None = _option(
        MODEL, "FILE", "A Jinja template, in place of the model's.", is_of_a_server=True
    )
    device: str = _option(MODEL, "NAME", "auto, cuda, cuda:N, mps or cpu.", "auto")
    dtype: str = _option(MODEL, "TYPE", f"Of the weights and the KV: {', '.join(DTYPES)}.", "auto", choices=DTYPES)

    cache: str | None = _option(
        CACHE,
        "NAME",
        f"Whose rules to follow: {', '.join(_CACHES)}.  [default: by the log's models and replies, or {VLLM.name}]",
        choices=_CACHES,
    )
    block_size: int | None = _number(
        CACHE, f"Tokens in a block.  [default: as the log shows, or the named server's, or {DEFAULT_BLOCK_SIZE}]"
    )
    num_blocks: int | None = _number(CACHE, "Usable blocks in the cache.")
    cache_memory: int | None = _number(CACHE, "The cache's size in memory, as in 20GiB.", 0, 2**100, "SIZE")
    cache_rules: str | None = _option(CACHE, "FILE.toml", "Changes to the hosted caches' numbers.")
    prices: str | tuple[float, ...] | None = _option(
        CACHE,
        "INPUT,CACHED[,WRITE]",
        "Of a million tokens. WRITE is for the shorter lifetime.  [default: the model's listed ones]",
    )

    kv_groups: str | None = _option(
        OF_VLLM, "LIST", "vLLM's groups, as in window:128,full.  [default: the model's]", is_of_a_server=True
    )
    max_num_seqs: int | None = _number(OF_VLLM, f"As in vLLM.  [default: {MAX_NUM_SEQS}]")
    max_num_batched_tokens: int | None = _number(OF_VLLM, f"As in vLLM.  [default: {MAX_NUM_BATCHED_TOKENS}]")
    step_ms: float | None = _number(
        OF_VLLM, "Requests arrive at their timestamps, and each step takes this long.", 0.01, 1e6, "MS"
    )
    kv_cache_dtype: str | None = _option(
        OF_VLLM, "TYPE", "As in vLLM, such as fp8.", choices=KV_CACHE_DTYPES, is_of_a_server=True
    )
    tensor_parallel_size: int | None = _number(OF_VLLM, "As in vLLM. Memory is then counted for one GPU.", most=1024)

    slots: int | None = _number(OF_LLAMA, "llama-server's -np.  [default: 4 that share one buffer]", most=MOST_SLOTS)
    cache_ram: int | None = _number(OF_LLAMA, "0 is off, and -1 has no limit.  [default: 8192]", -1, metavar="MIB")
    cache_reuse: int | None = _number(OF_LLAMA, "As in llama-server.  [default: 0]", 0)
    slot_prompt_similarity: float | None = _number(OF_LLAMA, "As in llama-server.  [default: 0.1]", 0, 1.0, "X")
    ctx_size: int | None = _number(OF_LLAMA, "llama-server's -c.  [default: no limit]")

    offload_memory: int | None = _number(OF_OFFLOAD, "The CPU tier's size, for all GPUs together.", 1, 2**100, "SIZE")
    offload_blocks: int | None = _number(OF_OFFLOAD, "The CPU tier's size, in GPU blocks.")
    offload_chunk: int | None = _number(
        OF_OFFLOAD, "What it stores as one.  [default: the backend's]", metavar="TOKENS"
    )
    offload_disk: bool = _option(OF_OFFLOAD, "", "A disk tier with no limit stands behind it.", False)
    offload_backend: str | None = _option(
        OF_OFFLOAD, "NAME", "native, which on SGLang is HiCache, or lmcache.", choices=("native", "lmcache")
    )

    replica_field: str | None = _option(
        OF_REPLICAS, "PATH", "Which replica served each request. `file` means one for each file.", is_of_a_server=True
    )
    replicas: int | None = _number(OF_REPLICAS, "Each with a cache of --num-blocks.  [default: the log's]", most=4096)
    router: str | None = _option(
        OF_REPLICAS,
        "NAME",
        f"{', '.join(ROUTERS)}.  [default: the log's, or {ROUTERS[0]}]",
        choices=ROUTERS,
        is_of_a_server=True,
    )

    group_by: str | None = _option(
        OUTPUT, "FIELD", "List the rate by model, project, session, tenant, app, release, replica or any field's path."
    )
    # The chat template that a server gave. No option sets it.
    template_text: str | None = None
    # What a server said of itself, if that filled in other settings.
    server: "ServerFacts | None" = None
    # Whether the log's files get numbers in place of their names.
    redact: bool = False

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            if (value := getattr(self, name)) is not None and option.choices:
                check_choice(name, value, option.choices)
            elif value is not None and option.range:
                least, most = option.range
                kind, what = (int, "a whole number") if isinstance(most, int) else (int | float, "a number")
                if not (isinstance(value, kind) and least <= value <= most):
                    raise UserError(f"{flag(name)} takes {what} from {least:,} to {most:,.0f}, not {value!r}.")
        if self.num_blocks and self.cache_memory is not None:
            raise UserError("--num-blocks and --cache-memory both set the cache's size. Pass one.")
        if self.offload_memory and self.offload_blocks:
            raise UserError("--offload-memory and --offload-blocks both set the tier's size. Pass one.")
        if self.replica_field and self.replicas:
            raise UserError("--replica-field tells the replicas, so leave out --replicas.")

    @property
    def provider(self) -> str | None:
        """Whose hosted cache the user asked for."""
        return self.cache if self.cache in HOSTED_CACHES else None

    @property
    def paths(self) -> list[str | None]:
        """The files and folders that the options name."""
        models = [name for name in (self.model, self.tokenizer) if name and is_path(name)]
        return [*models, self.chat_template, self.cache_rules]

    def given(self, *names: str) -> list[str]:
        """Of these settings, the flags of those that the user gave."""
        return [flag(name) for name in names if getattr(self, name) != DEFAULTS[name]]

    def as_options(self) -> Iterator[str]:
        """As they are typed, less those that have their default."""
        for name in filter(self.given, OPTIONS):
            yield flag(name)
            if metavar := OPTIONS[name].metavar:
                yield f"{getattr(self, name)}{'B' if metavar == 'SIZE' else ''}"

    def check_for_engine(self, way_out: str) -> None:
        """The embedded engine has one cache, with a place for every layer in every block."""
        others = self.given(*under(OF_VLLM, OF_LLAMA, OF_OFFLOAD, OF_REPLICAS), "cache_rules")
        if self.cache not in (None, VLLM.name):
            others.insert(0, "--cache")
        if others:
            raise UserError(f"{others[0]} needs a replay: the engine follows vLLM's current rules. {way_out}")


OPTIONS: dict[str, Option] = {one.name: one.metadata["option"] for one in fields(Settings) if one.metadata}
OF_A_SERVER = [name for name, option in OPTIONS.items() if option.is_of_a_server]
DEFAULTS = {one.name: one.default for one in fields(Settings)}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def under(*headings: str, but: Collection[str] = ()) -> list[str]:
    return [name for name, option in OPTIONS.items() if option.heading in headings and name not in but]
