"""What the command palette offers."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from textual.app import SystemCommand

from inspector.runtime.wording import count, tenant_name
from inspector.tui.screens.dashboard import Dashboard
from inspector.view.search import STATES, Order

_MOST_TENANTS = 30


def commands(screen: Dashboard) -> Iterator[SystemCommand]:
    for key in screen.KEYS:
        if key.command and (screen.state.sender or not key.sends):
            yield SystemCommand(key.command, f"key: {key.shown}", partial(screen.run_action, key.action))
    for order in Order:
        yield SystemCommand(f"Sort by {order.value}", "key: s", partial(screen.action_sort, order))
    prompts = screen.state.view.prompts.values()
    filters = {
        "cause": Counter(filter(None, map(screen.state.watched.cause_name, prompts))).most_common(),
        "tenant": Counter(tenant_name(prompt.salt) for prompt in prompts).most_common(_MOST_TENANTS),
    }
    for name, values in filters.items():
        for value, times in values:
            word = f'{name}:"{value}"' if " " in value else f"{name}:{value}"
            # The palette reads a title as markup, and a tenant's name is not ours.
            title = f"Filter by {name}: {value}".replace("[", "(").replace("]", ")")
            yield SystemCommand(title, count(times, "prompt"), partial(screen.action_filter, word))
    for state in STATES:
        yield SystemCommand(
            f"Filter by state: {state}", f"/state:{state}", partial(screen.action_filter, f"state:{state}")
        )
