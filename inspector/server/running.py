"""Runs the API until it is told to stop, or its engine does."""

import asyncio
import signal
import socket
from collections.abc import Callable

from aiohttp import web

from engine import events as ev
from engine.errors import UserError
from engine.process.parent import EngineProcess
from inspector.prompts.encoder import Encoder
from inspector.server.app import Api, Offer
from inspector.server.engine_client import EngineClient

_GRACE_SECONDS = 1.0


async def run(
    process: EngineProcess,
    encoder: Encoder,
    offer: Offer,
    listener: socket.socket,
    max_queue: int,
    tell: Callable[[ev.Loading | ev.Ready | str], None],
) -> None:
    """`tell` hears of loading and readiness, and gets warnings as text."""
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)

    def on_event(event: ev.Event) -> None:
        if isinstance(event, ev.Loading | ev.Ready):
            tell(event)
        else:
            stopped.set()

    engine = EngineClient(process, max_queue, on_event)
    app = Api(engine, encoder, offer, tell).application()
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_GRACE_SECONDS)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        await stopped.wait()
    finally:
        await runner.cleanup()
        engine.close()
    if engine.view.failure:
        raise UserError(engine.view.failure)
