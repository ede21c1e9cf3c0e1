"""The dashboard's keys. The bindings, the help and the command palette are all made from this table."""

from msgspec import Struct


class Key(Struct, frozen=True):
    keys: str
    shown: str
    action: str
    group: str
    help: str
    # Its name in the palette, if it is there.
    command: str = ""
    # Whether it needs an engine to send to.
    sends: bool = False


KEYS = (
    Key("space", "space", "pause", "Time", "pause, or go on", "Pause the picture, or go on"),
    Key("left,comma", "←", "step(-1)", "Time", "an event back", "Step back one event"),
    Key("right,full_stop", "→", "step(1)", "Time", "an event on", "Step on one event"),
    Key("left_square_bracket,shift+left", "[", "step_request(-1)", "Time", "a request back", "Step back one request"),
    Key("right_square_bracket,shift+right", "]", "step_request(1)", "Time", "a request on", "Step on one request"),
    Key("left_curly_bracket", "{", "scrub(-1)", "Time", "scrub back; or drag the bar"),
    Key("right_curly_bracket", "}", "scrub(1)", "Time", "scrub on"),
    Key("b", "b", "to_eviction", "Time", "go to the eviction", "Go to the eviction of this prefix or block"),
    Key("f", "f", "follow", "Time", "live, and follow the newest", "Return to live"),
    Key("p", "p", "hold", "Time", "hold the log; or play history", "Hold the log, or play the history"),
    Key("t", "t", "show('tree')", "Look", "the prefix tree", "Show the prefix tree"),
    Key("d", "d", "show('findings')", "Look", "findings and plots", "Show findings and plots"),
    Key("v", "v", "show('fleet')", "Look", "every replica and tier", "Show the fleet"),
    Key("m", "m", "misses_only", "Look", "leading-block misses only", "Show only leading-block misses"),
    Key("slash", "/", "search", "Look", "search and filter", "Search prompts and blocks"),
    Key("n", "n", "next_block(1)", "Look", "next block found; N: previous"),
    Key("N", "N", "next_block(-1)", "Look", ""),
    Key("s", "s", "sort", "Look", "sort the prompts"),
    Key("plus,equals_sign", "+", "zoom(-1)", "Look", "zoom the map in; -: out", "Zoom the block map in"),
    Key("minus", "-", "zoom(1)", "Look", "", "Zoom the block map out"),
    Key("escape", "esc", "back", "Look", "back; clear the search"),
    Key("i", "i", "type", "Send", "type a prompt", "Type a prompt", sends=True),
    Key("e", "e", "edit", "Send", "edit it and resend", "Edit the prompt and resend it", sends=True),
    Key("r", "r", "resend", "Send", "resend it as it is", "Resend the prompt", sends=True),
    Key("R", "R", "fix", "Send", "resend it fixed", "Resend the prompt fixed", sends=True),
    Key("x", "x", "cancel", "Send", "cancel it", "Cancel the prompt", sends=True),
    Key("c", "c", "clear", "Send", "clear the cache", "Clear the cache", sends=True),
    Key("w", "w", "export", "More", "export the listed prompts", "Export the listed prompts as a log"),
    Key("T", "T", "app.switch_theme", "More", "light or dark", "Switch between the light and dark themes"),
    Key("colon", ":", "app.command_palette", "More", "commands; also ctrl+p"),
    Key("question_mark", "?", "help", "More", "this help", "Help"),
    Key("q", "q", "app.quit", "More", "quit", "Quit"),
)
