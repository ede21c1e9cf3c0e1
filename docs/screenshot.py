"""Remakes docs/dashboard.svg from a real run of the default model."""

import asyncio
import re
from pathlib import Path

from engine.config import DEFAULT_BLOCK_SIZE, EngineConfig
from engine.process.parent import EngineProcess
from inspector.live.session import Session
from inspector.logs.encoder import Encoder, TextOptions
from inspector.logs.samples import TOUR_TOKENS, tour
from inspector.tui.app import InspectorApp

LAST_PROMPT = 11


async def main() -> None:
    config = EngineConfig(num_blocks=TOUR_TOKENS // DEFAULT_BLOCK_SIZE, min_decode_seconds=0.08, spare_a_core=True)
    with EngineProcess() as process:
        session = Session(process, config, Encoder(TextOptions()), tour(), max_tokens=32, interval=1.2)
        app = InspectorApp(session)
        async with app.run_test(size=(140, 36)) as pilot:
            while not (prompt := session.view.prompts.get(LAST_PROMPT)) or len(prompt.output_ids) < 6:
                if session.view.failure:
                    raise SystemExit(session.view.failure)
                await pilot.pause(0.1)
            svg = app.export_screenshot(simplify=True)
    # The picture should fetch nothing.
    svg = re.sub(r"@font-face \{.*?\}", "", svg, flags=re.DOTALL)
    svg = svg.replace("Fira Code, monospace", "DejaVu Sans Mono, Menlo, Consolas, monospace")
    svg = svg.replace("<svg ", '<svg xml:space="preserve" ', 1).replace("&#160;", " ")
    Path(__file__).with_name("dashboard.svg").write_text(svg, encoding="utf-8")


if __name__ == "__main__":
    asyncio.run(main())
