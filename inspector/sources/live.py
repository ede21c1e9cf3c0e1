"""What the proxy and a followed log share: a cache that is chosen, as `analyze` chooses it, from the calls so far."""

import math
from collections import deque
from collections.abc import Iterable

from more_itertools import partition

from engine import events as ev
from inspector.config.choice import choose_setup
from inspector.logs.log import Log
from inspector.logs.notes import Notes
from inspector.logs.request import Missing, Request
from inspector.predict.protocol import CacheSetup
from inspector.sources.monitor import Monitor
from inspector.sources.prediction import Prediction
from inspector.view.source import Origin, with_a_size
from inspector.view.watched_cache import WatchedCache

# The cache is chosen anew with each of this many calls, which are kept until then.
DECIDING_CALLS = 200
_DEFAULT_BLOCKS = 100_000


class LiveCache:
    prediction: Prediction

    def __init__(self, monitor: Monitor, watched: WatchedCache, origin: Origin) -> None:
        self.watched, self._monitor, self._origin = watched, monitor, origin
        # The prompts that have ended, for whoever prints them.
        self.ended: deque[int] = deque(maxlen=1_000_000)
        # The tokens that one id of a hash trace stands for.
        self.trace_block_size: int | None = None
        self._warned: set[str] = set()

    def choose(self, requests: Iterable[Request]) -> CacheSetup:
        whole, promptless = partition(lambda request: isinstance(request.prompt, Missing), requests)
        log = Log(list(whole), [], promptless=list(promptless), trace_block_size=self.trace_block_size)
        setup, _, caveats = choose_setup(self._monitor.settings, log)
        for text in {caveat.text for caveat in caveats} - self._warned:
            self._monitor.warn(text)
            self._warned.add(text)
        return with_a_size(setup, _DEFAULT_BLOCKS)

    def begin_on(self, setup: CacheSetup) -> None:
        model = self._monitor.encoder.options.model_name
        self.prediction = Prediction(setup, model, self._origin, self.trace_block_size or 1)

    def start_over(self, setup: CacheSetup, *, has_shown: bool) -> None:
        """The caller then gives all requests again, and begins on that cache."""
        if has_shown:
            cache = f"the {setup.facts.name} cache" if setup.facts.name else "their usage alone"
            self._monitor.warn(f"By the replies so far, requests are judged by {cache}. All are shown again.")
        self.ended.clear()
        self._monitor.encoder.notes = Notes()
        self._monitor.start_over(self.watched)

    def leave_cache(self) -> None:
        """What it served stays as it is shown. The caller then begins on another."""
        self._monitor.warn("The server has other settings now, so the prediction goes on with a new, empty cache.")
        self.prediction.predictor.run_until(math.inf)
        self.fold()

    def fold(self, *, tells_notes: bool = True) -> bool:
        """Shows what the prediction has done. Returns whether there was anything."""
        batches = self.prediction.receive()
        for batch in batches:
            self.watched.stats.batches += 1
            self._monitor.add(self.watched, batch, trusted=True)
            self.ended.extend(event.request for event in batch.events if isinstance(event, ev.RequestFinished))
        for text in self.watched.encoder.notes.take_new() if tells_notes else ():
            self._monitor.notice(self.watched, text)
            self._monitor.warn(text)
        return bool(batches)
