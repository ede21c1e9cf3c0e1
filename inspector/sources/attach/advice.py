"""What to try when no events arrive."""

_VLLM = """--kv-events-config '{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"ipc:///tmp/kv"}'"""
_SGLANG = """--kv-events-config '{"publisher":"zmq","endpoint":"ipc:///tmp/kv"}'"""
FLAGS = f"""\
Events are off unless the server is started with:
vLLM:   {_VLLM}
SGLang: {_SGLANG}
A server binds an endpoint with * or ipc://, and we connect. To one that names a host, such as \
tcp://127.0.0.1:5557, the server connects, and we need --bind."""

TAKEN = (
    "Another process has that port, such as another attach. A server that connects has one observer; for more, have it "
    "bind an ipc:// endpoint."
)


def silence(endpoint: str, bound: bool, connected: bool, malformed: int) -> str:
    if malformed:
        return f"What comes from {endpoint} is not KV events of vLLM, SGLang or prefix-inspect. Check the address."
    if connected:
        return f"Connected to {endpoint}, but no events yet: one comes when a request fills a new block.\n{FLAGS}"
    return f"No events from {endpoint}: nothing has {'connected to it' if bound else 'answered there'}.\n{FLAGS}"
