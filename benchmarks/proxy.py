"""The latency that `proxy` adds: the same requests straight to an upstream that answers at once, and through it."""

import asyncio
import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from statistics import median, quantiles

from aiohttp import web

from inspector.logs.samples import sample_path
from inspector.runtime.listening import listen

REQUESTS = 600
# As a steady client would; the inspection has that long for each.
GAP_SECONDS = 0.01
REPLY = {"choices": [{"message": {"role": "assistant", "content": "Yes."}}]}


async def upstream() -> None:
    async def answer(request: web.BaseRequest) -> web.Response:
        await request.read()
        return web.json_response(REPLY)

    listener, url = listen("127.0.0.1", 0)
    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    await web.SockSite(runner, listener).start()
    print(url, flush=True)
    await asyncio.Event().wait()


def milliseconds(connection: http.client.HTTPConnection, body: bytes) -> float:
    time.sleep(GAP_SECONDS)
    started = time.perf_counter()
    connection.request("POST", "/v1/chat/completions", body)
    connection.getresponse().read()
    return (time.perf_counter() - started) * 1000


def main() -> None:
    sample = json.loads(sample_path("support_bot").read_text(encoding="utf-8").splitlines()[0])["messages"][0][
        "content"
    ]
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/out", "w+") as out:  # noqa: PTH123
        server = subprocess.Popen([sys.executable, __file__, "upstream"], stdout=subprocess.PIPE, text=True)
        url = server.stdout.readline().strip()
        options = ["--upstream", url, "--port", "0", "--headless", "--log", f"{folder}/log"]
        proxy = subprocess.Popen([sys.executable, "-m", "inspector", "proxy", *options], stdout=out, stderr=out)
        try:
            time.sleep(5)
            out.seek(0)
            addresses = (url, re.search(r"http://\S+", out.read())[0])
            connections = [http.client.HTTPConnection(address.removeprefix("http://")) for address in addresses]
            for repeats in (3, 40):
                times: tuple[list[float], list[float]] = ([], [])
                for number in range(REQUESTS):
                    messages = [
                        {"role": "system", "content": sample * repeats},
                        {"role": "user", "content": f"{number}?"},
                    ]
                    body = json.dumps({"messages": messages}).encode()
                    for own, connection in zip(times, connections, strict=True):
                        own.append(milliseconds(connection, body))
                usual, slow = (pick(times[1]) - pick(times[0]) for pick in (median, lambda ms: quantiles(ms, n=20)[-1]))
                print(f"{len(body) / 1000:.0f} kB: {usual:.2f} ms added at the median, {slow:.2f} at p95")
        finally:
            for process in (proxy, server):
                process.terminate()
                process.wait()


if __name__ == "__main__":
    asyncio.run(upstream()) if sys.argv[1:] else main()
