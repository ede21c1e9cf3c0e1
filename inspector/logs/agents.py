"""Where coding agents keep their sessions. Their settings and credentials lie beside those, and no pattern has them."""

import glob
import os
from pathlib import Path
from typing import NamedTuple

from engine.errors import UserError

# Before an agent's name, in place of a path. Alone, it stands for every agent.
AGENT = "agent:"


class Store(NamedTuple):
    # The variable that moves it, and where it is without that.
    variable: str | None
    default: str | None
    # Of the sessions under it. An empty one is the path itself.
    patterns: tuple[str, ...]

    @property
    def root(self) -> Path | None:
        folder = os.environ.get(self.variable or "") or self.default
        return Path(os.path.expanduser(folder)) if folder else None  # noqa: PTH111


_CLINE_TASKS = "tasks/*/ui_messages.json"
# In VS Code, or any of its forks.
_CLINE_IN_EDITOR = (f"*/User/globalStorage/saoudrizwan.claude-dev/{_CLINE_TASKS}",)
AGENTS = {
    "claude-code": [
        Store("CLAUDE_CONFIG_DIR", "~/.claude", ("projects/*/*.jsonl", "projects/**/subagents/**/*.jsonl"))
    ],
    "codex": [Store("CODEX_HOME", "~/.codex", ("*sessions/**/*.jsonl", "*sessions/**/*.jsonl.zst"))],
    "pi": [
        Store("PI_CODING_AGENT_DIR", "~/.pi/agent", ("sessions/**/*.jsonl",)),
        Store("PI_CODING_AGENT_SESSION_DIR", None, ("*.jsonl", "*/*.jsonl")),
    ],
    "opencode": [
        Store("XDG_DATA_HOME", "~/.local/share", ("opencode/opencode*.db",)),
        Store("OPENCODE_DB", None, ("",)),
    ],
    "gemini-cli": [
        Store("GEMINI_CLI_HOME", "~", (".gemini/tmp/*/chats/**/*.jsonl", ".gemini/tmp/*/chats/**/*.json")),
    ],
    "cline": [
        Store("CLINE_DIR", "~/.cline", (f"data/{_CLINE_TASKS}",)),
        Store("CLINE_DATA_DIR", None, (_CLINE_TASKS,)),
        Store("XDG_CONFIG_HOME", "~/.config", _CLINE_IN_EDITOR),
        Store(None, "~/Library/Application Support", _CLINE_IN_EDITOR),
        Store(None, "~/.vscode-server", _CLINE_IN_EDITOR),
    ],
}


def is_agent(path: object) -> bool:
    return isinstance(path, str) and path.startswith(AGENT) and not os.path.lexists(path)


def session_patterns(path: str) -> list[str]:
    """For `glob`, of the agents that `agent:NAME` or `agent:` names."""
    name = path.removeprefix(AGENT)
    if name and name not in AGENTS:
        known = ", ".join(AGENT + other for other in AGENTS)
        raise UserError(f"There is no agent '{name}'. Choose from {known}, or {AGENT} for all.")
    stores = (store for agent in ([name] if name else AGENTS) for store in AGENTS[agent])
    return [
        str(Path(glob.escape(str(root)), pattern))
        for store in stores
        if (root := store.root)
        for pattern in store.patterns
    ]


def no_session(path: str) -> UserError:
    """Its notes have the places, one to a line."""
    name = path.removeprefix(AGENT)
    error = UserError(f"{path} found no session. If they are elsewhere, pass their folder.")
    error.add_note("We looked for:")
    for agent in [name] if name else AGENTS:
        for pattern in session_patterns(AGENT + agent):
            error.add_note(f"  {agent:<12} {pattern}")
    return error
