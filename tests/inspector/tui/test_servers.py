"""The dashboard on other servers' events, and on a recording."""

import re

from inspector.sources.attach.address import Address
from inspector.sources.attach.endpoint import Endpoint
from inspector.sources.playback import Playback
from inspector.tui.app import InspectorApp
from tests.harness import DATA
from tests.inspector.tui.conftest import Screen
from tests.servers import capture

CHAT = capture("vllm_0.32.0_server_chat")


async def test_what_a_stream_does_not_carry_shows_as_unknown_or_estimated(rig):
    rig.publish(rig.attach(), CHAT[2:17])
    async with Screen(InspectorApp(rig.monitor)).open((100, 30)) as d:
        for words in (
            "hit rate unknown",
            "? in use",
            "refcounts unknown",
            "(estimate)",
            "Stored chains",
            "evictions/s",
        ):
            assert words in d.text()
        assert "Partial picture. We joined after 2 batches." in d.text("#banner")
        await d.press("i")
        assert "only listens" in d.text("#hints")


async def test_silence_says_how_to_turn_events_on(rig, tmp_path):
    Endpoint(rig.monitor, rig.context, Address(f"ipc://{tmp_path}/k")).lose_patience()
    async with Screen(InspectorApp(rig.monitor)).open((80, 24)) as d:
        await d.press("left", "left_square_bracket", "left_curly_bracket", "b", "t", "d", "v", "p", "escape", "f")
        assert all(words in d.text() for words in ("waiting", "enable_kv_cache_events", "--bind", "q quit"))


async def test_the_fleet_shows_occupancy_and_duplicates_and_opens_a_replica(rig):
    for messages in (CHAT[:17], CHAT[:9]):
        rig.publish(rig.attach(num_blocks=32), messages)
    async with Screen(InspectorApp(rig.monitor)).open((100, 30)) as d:
        assert re.search(r"97% +31 .*\n.*62% +20 ", d.text("#fleet"))
        assert "3 blocks on all" in d.text("#detail")
        await d.press("down", "enter")
        assert ("20 cached" in d.text("#header"), "Stored chains" in d.text()) == (True, True)


async def test_a_recording_opens_at_its_end_rewinds_and_plays(rig):
    Playback(rig.monitor, str(DATA / "recording_v1.rec"))
    async with Screen(InspectorApp(rig.monitor)).open((100, 30)) as d:
        assert "A clock changes before stable text" in d.words("#detail")
        assert "the server reported 16" in d.words("#detail")
        await d.press("left_square_bracket", "left_square_bracket")
        assert d.listed() == [0, 1]
        await d.press("p")
        while "recording's end" not in d.text("#header"):
            d.app.screen.state.time.play_on(1)
            await d.pilot.pause(0.05)
        assert d.listed() == [0, 1, 2, 3]
