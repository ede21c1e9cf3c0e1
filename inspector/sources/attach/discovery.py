"""From a server's HTTP address to the endpoints of its events."""

from collections.abc import Iterator
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from engine.errors import UserError
from inspector.sources.attach.address import Address, PublishedBy, is_loopback, zmq_endpoint
from inspector.sources.attach.metrics import Metrics, fetch

_ANY_HOST = ("*", "0.0.0.0", "[::]", "::")
_MOST_RANKS = 256


class _VllmSource(msgspec.Struct):
    endpoint: str
    publisher: str | None = "zmq"
    enable_kv_cache_events: bool = True
    replay_endpoint: str | None = None
    tokenizer: str | None = None


class _SglangEvents(msgspec.Struct):
    endpoint_host: str
    endpoint_port_base: int
    replay_endpoint_port_base: int | None = None
    block_size: int = 0
    dp_size: int = 1


class _SglangInfo(msgspec.Struct):
    kv_events: _SglangEvents | None = None


def server_root(url: str) -> str:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or "@" in parts.netloc:
        raise UserError("A server's address looks like http://HOST:PORT, with no user name or password in it.")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


def discover(url: str, *, may_bind: bool) -> list[Address]:
    """One for each data-parallel rank."""
    server = server_root(url)
    found = list(_of_vllm(server)) or list(_of_sglang(server))
    if not found:
        raise UserError(
            f"{server} lists no KV event endpoint. Its events may be off: see docs/servers.md. An older server lists "
            f"none in any case: pass its endpoint, with --server {server}. llama-server has no events: use `proxy`."
        )
    host = urlsplit(server).hostname or ""
    metrics = Metrics.of(server)
    # A server's only rank has all its counts, with a rank's label or without.
    found = [replace(found[0], rank=None)] if len(found) == 1 else found
    return [with_metrics(_reachable(a, f"[{host}]" if ":" in host else host, may_bind), server, metrics) for a in found]


def with_metrics(address: Address, server: str, metrics: Metrics) -> Address:
    size, blocks = metrics.size(address.rank)
    size, blocks = size or address.block_size, address.num_blocks or blocks
    return replace(address, server=server, block_size=size, num_blocks=blocks, tier=metrics.tier(address.rank))


def _of_vllm(server: str) -> Iterator[Address]:
    try:
        sources = msgspec.json.decode(fetch(f"{server}/kv_event_sources") or b"{}", type=dict[int, _VllmSource])
    except msgspec.MsgspecError:
        return
    for rank, source in sorted(sources.items())[:_MOST_RANKS]:
        if source.enable_kv_cache_events and source.publisher in ("zmq", PublishedBy.OURS):
            kind = PublishedBy.OURS if source.publisher == PublishedBy.OURS else PublishedBy.VLLM
            # A name from another machine is no reason to download anything.
            model = (
                source.tokenizer if kind == PublishedBy.OURS and is_loopback(urlsplit(server).hostname or "") else None
            )
            yield Address(source.endpoint, replay=source.replay_endpoint, kind=kind, rank=rank, model=model)


def _of_sglang(server: str) -> Iterator[Address]:
    try:
        events = msgspec.json.decode(fetch(f"{server}/server_info") or b"{}", type=_SglangInfo).kv_events
    except msgspec.MsgspecError:
        return
    if events is None:
        return
    for rank in range(min(events.dp_size, _MOST_RANKS)):
        host, replay_base = events.endpoint_host, events.replay_endpoint_port_base
        live = f"tcp://{host}:{events.endpoint_port_base + rank}"
        replay = None if replay_base is None else f"tcp://{host}:{replay_base + rank}"
        yield Address(live, replay=replay, kind=PublishedBy.SGLANG, block_size=events.block_size, rank=rank)


def _reachable(address: Address, server_host: str, may_bind: bool) -> Address:
    def from_here(endpoint: str) -> str:
        host, _, port = zmq_endpoint(endpoint).removeprefix("tcp://").rpartition(":")
        if (endpoint.startswith("ipc://") or is_loopback(host)) and not is_loopback(server_host):
            raise UserError(f"The server publishes on {endpoint}, which only its own machine can reach. Attach there.")
        return f"tcp://{server_host}:{port}" if host in _ANY_HOST else endpoint

    host = address.endpoint.removeprefix("tcp://").rpartition(":")[0]
    # A server usually connects to an endpoint that names a host. We open a port to the network only when told to.
    named = address.endpoint.startswith("tcp://") and host not in _ANY_HOST and address.kind != PublishedBy.OURS
    bind = None if named and (may_bind or is_loopback(host)) else False
    endpoint = from_here(address.endpoint)
    return replace(address, endpoint=endpoint, bind=bind, replay=address.replay and from_here(address.replay))
