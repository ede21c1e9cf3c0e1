"""The prompt editor's marks, as they are drawn."""

from itertools import groupby

import pytest

from inspector.logs.reader import read_logs
from tests.harness import write_lines

SYSTEM = "The library opens at nine and closes at six.\x1b\u202e\nMembers may borrow eight books for three weeks."


def shaded(d, field):
    """The text of a field in stretches of one shade, each with whether it is green; and how many edges it marks."""
    area = d.app.screen.query("_Field")[field]
    drawn = [part for y in range(area.size.height) for part in area.render_line(y)]
    runs = groupby(drawn, key=lambda part: part.style.bgcolor.triplet)
    stretches = [(colour, "".join(part.text for part in parts).replace("┊", " ")) for colour, parts in runs]
    plain = area.rich_style.bgcolor.triplet
    marked = [(text, colour.green > colour.red) for colour, text in stretches if colour != plain and text.strip()]
    return marked, sum(len(part.text) if part.style.underline else part.text.count("┊") for part in drawn)


@pytest.mark.parametrize("question", ["When do you open on a Saturday, and when do you close?", "a"])
async def test_the_editor_shades_each_block_and_follows_the_typing(dashboard, tmp_path, question):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    log = read_logs([str(write_lines(tmp_path / "log.jsonl", [{"messages": messages}]))])
    async with dashboard(log, no_model=True, block_size=8) as d:
        await d.play_all()
        blocks = d.sender.watched.blocks_text(d.view.prompts[0])
        await d.press("e", "tab", "tab")
        stretches, edges = shaded(d, 0)
        assert all(is_green for _, is_green in stretches)
        assert (stretches[0][0], stretches[-1][0]) == (blocks[0].partition("\n")[2], blocks[edges].partition("<")[0])
        assert "".join(text for text, _ in shaded(d, 1)[0]) == question
        assert "a new 8-token block" in d.text("#legend")

        await d.press("shift+tab", "shift+tab", "down", "X", "tab", "tab")
        await d.pilot.pause(0.15)
        stretches, _ = shaded(d, 0)
        assert (stretches[0][1], [is_green for text, is_green in stretches if "X" in text]) == (True, [False])
        assert not any(is_green for _, is_green in shaded(d, 1)[0])
