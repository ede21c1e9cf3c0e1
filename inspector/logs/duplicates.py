"""Finds the calls that a log has twice, as when rotated files overlap. A call that was really sent twice is kept."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from hashlib import blake2b
from itertools import chain, filterfalse, pairwise
from typing import TypeVar

from inspector.logs.profile import id_hash
from inspector.logs.request import Request
from inspector.logs.store import StoredRequests

N = TypeVar("N", int, float)


def duplicates(stores: Sequence[StoredRequests], times_by_file: Sequence[Iterable[float]]) -> dict[int, str]:
    """By number, the file of each request that an earlier one stands for. Most logs need not be read again for this."""
    ids = _repeated(chain.from_iterable(store.profile.reply_ids for store in stores))
    distinct_times = (set(filterfalse(math.isnan, times)) for times in times_by_file)
    times = _repeated(chain.from_iterable(distinct_times)) if len(times_by_file) > 1 else set()
    found: dict[int, str] = {}
    for store in stores if ids or times else ():
        suspects = [
            (request.index, request.place.file, request.time, request.reply_id, _body_digest(request))
            for request in store
            if request.time in times or (request.reply_id and id_hash(request.reply_id) in ids)
        ]
        # A mock gives every reply the same id, which then tells nothing.
        bodies_of_id = Counter(reply_id for reply_id, _ in {suspect[3:] for suspect in suspects})
        # By key, how often each file has it. The file that has it most often says how many calls there were.
        seen = defaultdict[Hashable, Counter[str]](Counter)
        logged_once = set[Hashable]()
        for index, file, time, reply_id, body in suspects:
            has_own_id = reply_id is not None and bodies_of_id[reply_id] == 1
            if has_own_id and (file, time, reply_id) in logged_once:
                found[index] = file
            elif has_own_id or time is not None:
                logged_once.add((file, time, reply_id))
                by_file = seen[reply_id if has_own_id else (time, body)]
                if by_file[file] < max(by_file.values(), default=0):
                    found[index] = file
                by_file[file] += 1
    return found


def _repeated(numbers: Iterable[N]) -> set[N]:
    """Sorting takes far less memory than counting."""
    return {number for number, following in pairwise(sorted(numbers)) if number == following}


def _body_digest(request: Request) -> bytes:
    body = request.prompt, request.model, request.adapter, request.salt, request.user, request.session
    return blake2b(ascii(body).encode(), digest_size=16).digest()
