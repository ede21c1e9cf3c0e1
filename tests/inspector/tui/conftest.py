"""The real dashboard on a real engine with a tiny model. The test steps the engine and the clock."""

import asyncio
import math
import re
from contextlib import asynccontextmanager

import pytest
import textual.app
import textual.pilot

from engine.commands import Cancel, Clear, Start, Submit
from engine.config import EngineConfig
from engine.core import Engine
from engine.model.loader import load_runner
from inspector.config.choice import choose_setup
from inspector.config.settings import Settings
from inspector.logs.log import Log
from inspector.prompts.encoder import Encoder, TextOptions
from inspector.sources.backends import CacheOnly, Embedded
from inspector.sources.sender import Sender
from inspector.tui.app import InspectorApp


async def until_idle(*_):
    """Textual guesses this from the CPU time over 20 ms, twice for each key. The event loop knows."""
    await asyncio.sleep(0)
    while asyncio.get_running_loop()._ready:
        await asyncio.sleep(0)


textual.app.wait_for_idle = textual.pilot.wait_for_idle = until_idle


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


class Screen:
    def __init__(self, app):
        self.app = app

    @asynccontextmanager
    async def open(self, size):
        async with self.app.run_test(size=size) as self.pilot:
            await self.settle()
            yield self

    async def settle(self):
        """Until all has been folded, worked out and drawn."""
        screen = self.app.screen_stack[0]
        while True:
            self._fold()
            screen.update_loop.draw()
            if not any(task.busy for task in screen.state.background):
                break
            for task in screen.state.background:
                task._rest_seconds = 0
            await asyncio.sleep(0.002)
        await self._lay_out()

    async def _lay_out(self):
        """A panel that changes its size asks for another layout."""
        while True:
            await self.pilot.pause()
            await until_idle()
            if not (self.app.screen._layout_required or self.app.screen._callbacks):
                break

    def _fold(self):
        while self.app.screen_stack[0].update_loop.work():
            pass

    async def press(self, *keys):
        for key in keys:
            await self.pilot.press(key)
            await self._lay_out()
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

    def words(self, selector):
        """A panel's text without its frame and line breaks."""
        return " ".join(word for line in self.text(selector).splitlines() for word in line[1:-1].split())

    def cells(self):
        """The block map without its frame and its heading."""
        return "\n".join(self.text("#blocks").splitlines()[2:-1])

    async def click(self, selector, words):
        y, line = next(pair for pair in enumerate(self.text(selector).splitlines()) if words in pair[1])
        await self.pilot.click(selector, offset=(line.index(words), y))

    def row(self, number):
        return next(line for line in self._list().splitlines() if line[2:].split()[:1] == [str(number)])

    def _list(self):
        return self.text("#calls" if self.app.screen.state.source.calls else "#prompts")

    def listed(self):
        return [int(found) for found in re.findall(r"^│[▸▐ ] *(\d+) ", self._list(), re.MULTILINE)]


class Driver(Screen):
    def __init__(self, model, log, no_model, cache="vllm", server=None, captions=None, **config):
        self.now = 0.0
        self.source = InlineSource()
        config = EngineConfig(model=model, device="cpu", **{"num_blocks": 48, **config})
        backend = Embedded(self.source, config)
        if no_model:
            settings = Settings(**server or {"cache": cache, "block_size": config.block_size})
            backend = CacheOnly(config, choose_setup(settings, log)[0], log.trace_block_size)
        encoder = Encoder(TextOptions(model), log)
        self.sender = Sender(
            backend, encoder, log, max_tokens=8, interval=1.0, clock=lambda: self.now, captions=captions
        )
        super().__init__(InspectorApp(self.sender.monitor, self.sender))
        self.view = self.sender.watched.timeline.live

    async def load(self):
        while not (self.source.config or self.view.info):
            await self.pilot.pause(0.02)
        if config := self.source.config:
            tokenizer = self.sender.watched.encoder.tokenizer
            self.source.engine = Engine(config, load_runner(config), tokenizer, self.source.batches.append)
        await self.settle()

    async def step(self, steps=1, seconds=0.0):
        """Each step of the engine takes `seconds`."""
        for _ in range(steps):
            if self.source.engine:
                self.source.engine.step()
            self.now += seconds
            self._fold()
        await self.settle()

    async def play_all(self):
        engine = self.source.engine
        while not self.sender.player.finished or (engine and engine.busy):
            await self.step(20, seconds=0.25 if engine else 1)

    def request(self, number):
        return self.view.prompts[number].request


@pytest.fixture
def dashboard(tiny_model, monkeypatch):
    # The map's marks would come and go with the speed of the machine.
    monkeypatch.setattr("inspector.tui.state.dashboard._FLASH_SECONDS", -math.inf)

    @asynccontextmanager
    async def open_dashboard(log=None, size=(140, 40), loaded=True, model=tiny_model, no_model=False, **config):
        driver = Driver(model, log or Log([], []), no_model, **config)
        async with driver.app.run_test(size=size) as driver.pilot:
            if loaded:
                await driver.load()
            yield driver

    return open_dashboard
