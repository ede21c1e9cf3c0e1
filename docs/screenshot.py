"""Remakes the pictures in docs/ from real runs of the default model."""

import asyncio
import re
from collections.abc import Callable
from pathlib import Path

from textual.pilot import Pilot

from engine.config import EngineConfig
from engine.defaults import DEFAULT_BLOCK_SIZE
from engine.process.parent import EngineProcess
from inspector.config.choice import choose_setup
from inspector.config.settings import Settings
from inspector.lessons.course import Course, course_process
from inspector.lessons.table import LESSONS
from inspector.logs.demo_traffic import CAPTIONS, DEMO_POOL_TOKENS, demo_traffic
from inspector.logs.reader import read_logs
from inspector.prompts.encoder import Encoder, TextOptions
from inspector.sources.backends import CacheOnly, Embedded
from inspector.sources.sender import Sender
from inspector.tui.app import InspectorApp
from inspector.tui.lesson_apps import CourseApp
from inspector.tui.screens.dashboard import Dashboard
from inspector.tui.screens.lesson import LessonScreen


async def save(pilot: Pilot[None], name: str) -> None:
    await pilot.pause(0.4)
    svg = pilot.app.export_screenshot(simplify=True)
    # The picture should fetch nothing.
    svg = re.sub(r"@font-face \{.*?\}", "", svg, flags=re.DOTALL)
    svg = svg.replace("Fira Code, monospace", "DejaVu Sans Mono, Menlo, Consolas, monospace")
    svg = svg.replace("<svg ", '<svg xml:space="preserve" ', 1).replace("&#160;", " ")
    # Chromium does not pass xml:space down to the text.
    svg = svg.replace("<style>", "<style>text { white-space: pre }", 1)
    Path(__file__).with_name(f"{name}.svg").write_text(svg, encoding="utf-8")


async def hosted() -> None:
    setup, log, _ = choose_setup(Settings(), read_logs(["sample:coding_agent"]))
    sender = Sender(CacheOnly(EngineConfig(), setup), Encoder(TextOptions(), log), log, max_tokens=32, interval=0)
    async with InspectorApp(sender.monitor, sender).run_test(size=(130, 36)) as pilot:
        while not sender.player.finished:
            await pilot.pause(0.1)
        await pilot.press("end", *["up"] * 4)
        await pilot.pause(4)
        await save(pilot, "calls")


async def lesson() -> None:
    with course_process() as process:
        app = CourseApp(Course(process, "cpu", pace=0), [LESSONS["eviction"]])
        async with app.run_test(size=(100, 26)) as pilot:
            await pilot.pause()
            screen = app.screen
            assert isinstance(screen, LessonScreen)
            for step in (0, 1):
                screen.show_step(step, asked=True)
                while not screen.card.answered:
                    await pilot.pause(0.1)
            await save(pilot, "lesson")


async def main() -> None:
    config = EngineConfig(num_blocks=DEMO_POOL_TOKENS // DEFAULT_BLOCK_SIZE, min_decode_seconds=0.11, spare_a_core=True)
    with EngineProcess() as process:
        backend, log = Embedded(process, config), demo_traffic()
        sender = Sender(backend, Encoder(TextOptions(), log), log, max_tokens=32, interval=1.2, captions=CAPTIONS)
        live = sender.watched.timeline.live
        async with InspectorApp(sender.monitor, sender).run_test(size=(130, 36)) as pilot:

            async def until(done: Callable[[], object]) -> None:
                while not done():
                    if live.failure:
                        raise SystemExit(live.failure)
                    await pilot.pause(0.1)

            await until(lambda: sender.player.finished and not live.active)
            # Just before #9 comes, #7 and #8 share a prefix.
            timeline, screen = sender.watched.timeline, pilot.app.screen
            assert isinstance(screen, Dashboard)
            screen.state.step_to(timeline.requests[9])
            screen.state.select_prompt(4)
            await save(pilot, "dashboard")
            screen.state.select_prompt(8)
            await pilot.press("tab", "tab", "z")
            await save(pilot, "map")
            await pilot.press("escape", "f", "t", "down", "down")
            await save(pilot, "tree")
            await pilot.press("d")
            await pilot.pause(2)
            await save(pilot, "findings")
            for name, keys in (("what_if", ["a"]), ("overview", ["o"]), ("diff", ["number_sign", "4", "enter", "D"])):
                await pilot.press(*keys)
                await pilot.pause(2)
                await save(pilot, name)
            evicted = next(
                prompt.id for prompt in live.prompts.values() if sender.watched.cause_label(prompt) == "evicted"
            )
            await pilot.press("escape", "home", *["down"] * evicted, "b")
            await save(pilot, "rewound")


if __name__ == "__main__":
    asyncio.run(lesson())
    asyncio.run(hosted())
    asyncio.run(main())
