"""The real dashboard on a real engine with a tiny model. The test steps the engine and the clock."""

from contextlib import asynccontextmanager

import pytest

from engine.commands import Cancel, Clear, Start, Submit
from engine.config import EngineConfig
from engine.core import Engine
from engine.model.loader import load_runner
from inspector.live.session import Session
from inspector.logs.encoder import Encoder, TextOptions
from inspector.logs.request import Log
from inspector.tui.app import InspectorApp


class InlineSource:
    def __init__(self):
        self.batches, self.engine, self.config = [], None, None

    def send(self, command):
        match command:
            case Start(config):
                self.config = config
            case Submit():
                self.engine.submit(command)
            case Cancel(request):
                self.engine.cancel(request)
            case Clear():
                self.engine.pool.clear()

    def receive(self):
        if self.engine:
            self.engine.flush()
        batches, self.batches[:] = list(self.batches), []
        return batches


class Driver:
    def __init__(self, model, log, **config):
        self.now = 0.0
        self.source = InlineSource()
        self.session = Session(
            self.source,
            EngineConfig(model=model, device="cpu", **{"num_blocks": 48, **config}),
            Encoder(TextOptions(model), log),
            log,
            max_tokens=8,
            interval=1.0,
            clock=lambda: self.now,
        )
        self.app = InspectorApp(self.session)
        self.view = self.session.view

    async def load(self):
        while self.source.config is None:
            await self.pilot.pause(0.02)
        config, tokenizer = self.source.config, self.session.encoder.tokenizer
        self.source.engine = Engine(config, load_runner(config), tokenizer, self.source.batches.append)
        await self.settle()

    async def settle(self):
        self.app.screen_stack[0].tick()
        await self.pilot.pause()

    async def step(self, steps=1, seconds=0.0):
        """Each step of the engine takes `seconds`."""
        for _ in range(steps):
            self.source.engine.step()
            self.now += seconds
            self.app.screen_stack[0].tick()
        await self.pilot.pause()

    async def play_all(self):
        while not self.session.player.finished or self.source.engine.busy:
            await self.step(10, seconds=0.25)

    async def press(self, *keys):
        await self.pilot.press(*keys)
        await self.settle()

    async def paste(self, text):
        self.app.focused.insert_text_at_cursor(text)
        await self.pilot.pause()

    def text(self, selector=None):
        """What is on the screen, or on the part of it that a widget covers."""
        screen = self.app.screen
        region = screen.query_one(selector).region if selector else screen.region
        strips = screen._compositor.render_strips()[region.y : region.bottom]
        return "\n".join(strip.crop(region.x, region.right).text for strip in strips)

    def row(self, number):
        return next(line for line in self.text("#prompts").splitlines() if line[2:].split()[0] == str(number))

    def toasts(self):
        return " ".join(notification.message for notification in self.app._notifications)


@pytest.fixture
def dashboard(tiny_model):
    @asynccontextmanager
    async def open_dashboard(log=None, size=(140, 40), loaded=True, model=tiny_model, **config):
        driver = Driver(model, log or Log([], []), **config)
        async with driver.app.run_test(size=size) as driver.pilot:
            if loaded:
                await driver.load()
            yield driver

    return open_dashboard
