"""The dashboard's keys. The bindings, the help and the command palette are all made from this table."""

from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace
from textual.binding import Binding, BindingType
from textual.keys import format_key

_LABELS = {"escape": "esc", "pagedown": "PgDn", "pageup": "PgUp", "enter": "enter", "space": "space"}


class Key(Struct, frozen=True):
    # Separated by commas. The help shows the first.
    keys: str
    action: str
    group: str
    help: str
    # Its name in the palette, if it is there.
    command: str = ""
    # Whether it needs an engine to send to.
    sends: bool = False
    # Whether it needs a cache whose inside can be seen, which a hosted one's cannot.
    own_cache: bool = False

    @property
    def label(self) -> str:
        first = self.keys.partition(",")[0]
        return _LABELS.get(first) or format_key(first)


def bindings(keys: Iterable[Key]) -> list[BindingType]:
    # A key that opens a line acts before the next key is handed out, so that text typed at once lands in that line.
    return [Binding(key.keys, key.action, show=False, priority=key.action.startswith("search")) for key in keys]


def overriding(preferred: Sequence[Key], others: Iterable[Key]) -> tuple[Key, ...]:
    """For a screen that gives some keys another meaning. An action keeps those of its keys that are left."""
    taken = {name for key in preferred for name in key.keys.split(",")}
    remaining = (
        replace(key, keys=",".join(name for name in key.keys.split(",") if name not in taken)) for key in others
    )
    return (*preferred, *(key for key in remaining if key.keys))


KEYS = (
    Key("o", "show('overview')", "Views", "overview, and the whole run", "Show the overview"),
    Key("d", "show('findings')", "Views", "findings: causes and fixes", "Show the findings"),
    Key("a", "what_if", "Views", "what if: try a change", "What if: try a fix, a size or another cache"),
    Key("D", "show('diff')", "Views", "diff of two prompts", "Compare the prompt with an earlier one"),
    Key("t", "show('tree')", "Views", "the cache as a prefix tree", "Show the prefix tree", own_cache=True),
    Key("v", "show('fleet')", "Views", "every replica and tier", "Show every replica and tier", own_cache=True),
    Key("z", "full_screen", "Views", "this panel, full screen", "Give this panel the whole screen"),
    Key("escape", "back", "Views", "back; clear a filter"),
    Key("space", "pause", "Time", "pause, or go on", "Pause the picture, or go on"),
    Key("left,comma", "step(-1)", "Time", "one event back", "Step back one event"),
    Key("right,full_stop", "step(1)", "Time", "one event forward", "Step forward one event"),
    Key("left_square_bracket,shift+left", "step_request(-1)", "Time", "one prompt back", "Step back one prompt"),
    Key("right_square_bracket,shift+right", "step_request(1)", "Time", "one prompt forward", "Step forward one prompt"),
    Key("left_curly_bracket", "scrub(-1)", "Time", "far back; or drag the bar"),
    Key("right_curly_bracket", "scrub(1)", "Time", "far forward"),
    Key("b", "to_cause", "Time", "rewind to the cause", "Rewind to the eviction, or to where the finding began"),
    Key("f", "follow", "Time", "live, and follow the newest", "Return to live"),
    Key("p", "hold", "Time", "hold the log; or play history", "Hold the log, or play the history"),
    Key("number_sign", "search('#')", "Find", "go to a prompt by its number", "Go to a prompt by its number"),
    Key("slash", "search", "Find", "search and filter", "Search prompts and blocks"),
    Key("n", "next_block(1)", "Find", "next block found", own_cache=True),
    Key("N", "next_block(-1)", "Find", "previous block found", own_cache=True),
    Key("m", "misses_only", "Find", "leading-block misses only", "Show only leading-block misses"),
    Key("s", "sort", "Find", "sort the prompts"),
    Key("asterisk", "pin", "Find", "pin a prompt for the diff", "Pin the prompt, to compare others with it"),
    Key("plus,equals_sign", "zoom(-1)", "Find", "zoom the block map in", "Zoom the block map in", own_cache=True),
    Key("minus", "zoom(1)", "Find", "zoom it out", "Zoom the block map out", own_cache=True),
    Key("i", "type", "Send", "type a prompt", "Type a prompt", sends=True),
    Key("e", "edit", "Send", "edit the selected prompt", "Edit the prompt and resend it", sends=True),
    Key("r", "resend", "Send", "resend it as it is", "Resend the prompt", sends=True),
    Key("R", "fix", "Send", "resend it with its fix", "Resend the prompt with its fix", sends=True),
    Key("x", "cancel", "Send", "cancel it", "Cancel the prompt", sends=True, own_cache=True),
    Key("c", "clear", "Send", "clear the cache", "Clear the cache", sends=True, own_cache=True),
    Key("w", "export", "More", "save the listed prompts", "Export the listed prompts as a log"),
    Key("T", "app.switch_theme", "More", "light or dark", "Switch between the light and dark themes"),
    Key("colon", "app.command_palette", "More", "commands; also ctrl+p"),
    Key("question_mark", "help", "More", "this help, and the legend", "Help"),
    Key("q", "app.quit", "More", "quit", "Quit"),
)
# On a hosted cache, these take the place of the keys above.
CALL_KEYS = (
    Key("b", "to_cause", "Calls", "latest break, then earlier", "Go to the latest break"),
    Key("B", "to_break(1)", "Calls", "next break", "Go to the next break"),
    Key("m", "misses_only", "Calls", "breaks only", "Show only the breaks"),
    Key("enter", "narrow", "Calls", "its conversation; its session", "Show only this conversation"),
    Key("left,comma,left_square_bracket,shift+left", "step(-1)", "Time", "one call back", "Step back one call"),
    Key(
        "right,full_stop,right_square_bracket,shift+right",
        "step(1)",
        "Time",
        "one call forward",
        "Step forward one call",
    ),
)
