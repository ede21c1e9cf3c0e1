"""Follows each conversation's Mamba states, as vLLM does, to tell when one is two turns old and can go first."""

from collections.abc import Callable
from enum import Enum, auto


class _Status(Enum):
    # The first state of a conversation, which may be a prefix that others share.
    START = auto()
    # A finished request has resumed from it already.
    CONTINUED = auto()


class OldStates:
    def __init__(self) -> None:
        # By a state's key: a status, or the key of the state that its request resumed from.
        self._before: dict[bytes, bytes | _Status] = {}

    def __len__(self) -> int:
        return len(self._before)

    def finished(self, hit: bytes | None, junction: bytes | None, tip: bytes | None) -> bytes | None:
        """A request resumed from `hit`, and its furthest state is `tip`. Returns the state that is old now, if any."""
        before = self._before
        if junction is not None:
            before.pop(junction, None)
        if tip is None or tip in (hit, junction):
            return None
        if hit is None or hit not in before:
            before[tip] = _Status.START
            return None
        older = before[hit]
        if older is _Status.CONTINUED:
            # A second request goes on from the same state, so it is shared and no longer one conversation's.
            del before[hit]
            before[tip] = _Status.START
            return None
        before[hit], before[tip] = _Status.CONTINUED, hit
        return None if isinstance(older, _Status) or before.pop(older, _Status.START) is _Status.START else older

    def keep_only(self, is_cached: Callable[[bytes], bool]) -> None:
        self._before = {key: older for key, older in self._before.items() if is_cached(key)}
