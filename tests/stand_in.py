"""A provider on loopback that answers every API's calls with one stub reply, streamed or whole."""

import base64
import json
import struct
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

TEXT = "Done."
_MESSAGE = {"id": "msg", "type": "message", "role": "assistant", "model": "m", "stop_reason": "end_turn"}
_MESSAGE["usage"] = {"input_tokens": 10, "output_tokens": 2}
_CONVERSE_USAGE = {"usage": {"inputTokens": 10, "outputTokens": 2, "totalTokens": 12}, "metrics": {"latencyMs": 1}}
_CLAUDE_EVENTS = [
    {"type": "message_start", "message": {**_MESSAGE, "content": []}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": TEXT}},
    {"type": "content_block_stop", "index": 0},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 2}},
    {"type": "message_stop"},
]
_CONVERSE_EVENTS = [
    ("messageStart", {"role": "assistant"}),
    ("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": TEXT}}),
    ("contentBlockStop", {"contentBlockIndex": 0}),
    ("messageStop", {"stopReason": "end_turn"}),
    ("metadata", _CONVERSE_USAGE),
]


def _whole(reply):
    return "application/json", json.dumps(reply).encode()


def _events(events):
    lines = (
        ("event: {}\n".format(one["type"]) if "type" in one else "") + f"data: {json.dumps(one)}\n\n" for one in events
    )
    return "text/event-stream", "".join(lines).encode()


def _aws_events(events):
    frames = b""
    for name, event in events:
        pairs = (":event-type", name), (":content-type", "application/json"), (":message-type", "event")
        headers = b"".join(bytes([len(k)]) + k.encode() + struct.pack(">BH", 7, len(v)) + v.encode() for k, v in pairs)
        payload = json.dumps(event).encode()
        frame = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
        frame += struct.pack(">I", zlib.crc32(frame)) + headers + payload
        frames += frame + struct.pack(">I", zlib.crc32(frame))
    return "application/vnd.amazon.eventstream", frames


def reply_to(path, body):
    """Its content type and its bytes."""
    path, streams = path.partition("?")[0], body.get("stream")
    if path.endswith("/converse-stream"):
        return _aws_events(_CONVERSE_EVENTS)
    if path.endswith("/converse"):
        message = {"role": "assistant", "content": [{"text": TEXT}]}
        return _whole({"output": {"message": message}, "stopReason": "end_turn", **_CONVERSE_USAGE})
    if path.endswith("/invoke-with-response-stream"):
        chunks = (base64.b64encode(json.dumps(event).encode()).decode() for event in _CLAUDE_EVENTS)
        return _aws_events(("chunk", {"bytes": chunk}) for chunk in chunks)
    if path.endswith(("/messages", "/invoke")):
        return _events(_CLAUDE_EVENTS) if streams else _whole({**_MESSAGE, "content": [{"type": "text", "text": TEXT}]})
    if path.endswith("enerateContent"):
        reply = {"candidates": [{"content": {"role": "model", "parts": [{"text": TEXT}]}, "finishReason": "STOP"}]}
        reply["usageMetadata"] = {"promptTokenCount": 10}
        return _events([reply]) if ":stream" in path else _whole(reply)
    if path.endswith("/responses"):
        output = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": TEXT}]}
        reply = {"object": "response", "output": [output], "usage": {"input_tokens": 10, "output_tokens": 2}}
        return _events([{"type": "response.completed", "response": reply}]) if streams else _whole(reply)
    choice = {"index": 0, "delta" if streams else "message": {"role": "assistant", "content": TEXT}}
    reply = {"id": "chat", "choices": [{**choice, "finish_reason": "stop"}], "usage": {"prompt_tokens": 10}}
    return _events([reply]) if streams else _whole(reply)


@contextmanager
def provider(refusal=lambda request: None):
    """It has its `url`, and the `requests` that it got. `refusal` may give a status for one."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            requests.append(request := SimpleNamespace(path=self.path, headers=self.headers, body=body))
            status = refusal(request)
            kind, reply = _whole({"message": "Refused."}) if status else reply_to(self.path, json.loads(body))
            self.send_response(status or 200)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", requests=requests)
        finally:
            server.shutdown()
