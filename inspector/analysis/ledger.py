"""Where each uncached token went. docs/findings.md describes the method."""

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import fields

from engine.cache.keys import matchable_blocks
from inspector.diagnosis.diagnoser import Diagnosis
from inspector.simulation.replay import Seen
from inspector.simulation.routing import Job


class Ledger(Struct, frozen=True):
    first_seen: int = 0
    block_rounding: int = 0
    prompt_changed: int = 0
    evicted: int = 0
    other_replica: int = 0
    isolated: int = 0


def total(ledgers: Iterable[Ledger]) -> Ledger:
    return Ledger(*map(sum, zip(*map(attrgetter(*(line.name for line in fields(Ledger))), ledgers), strict=True)))


def ledgers(
    jobs: Sequence[Job], routes: Sequence[int], cached: Sequence[int], diagnoses: Sequence[Diagnosis], block_size: int
) -> Iterator[Ledger]:
    """Each line is the step from one cache to a kinder one, so the lines cannot overlap or leave a gap."""
    # The keys that each replica has ever had, and that any has.
    stored, anywhere_stored = {replica: Seen() for replica in set(routes)}, Seen()
    for job, replica, hit, diagnosis in zip(jobs, routes, cached, diagnoses, strict=True):
        length, keys = job.prompt.num_tokens, job.chain.keys
        most = matchable_blocks(length, block_size)
        here = min(stored[replica].add(keys), most)
        anywhere = min(anywhere_stored.add(keys), most) if len(stored) > 1 else here
        # A model that ran may also have hit its own replies, which the log does not hold.
        unlimited = max(here * block_size, hit)
        one_replica = max(anywhere * block_size, unlimited)
        one_tenant = max(min(diagnosis.shared_tokens // block_size, most) * block_size, one_replica)
        by_token = max(diagnosis.shared_tokens, one_tenant)
        changed = min(diagnosis.changed_tokens, length - by_token)
        yield Ledger(
            first_seen=length - by_token - changed,
            block_rounding=by_token - one_tenant,
            prompt_changed=changed,
            evicted=unlimited - hit,
            other_replica=one_replica - unlimited,
            isolated=one_tenant - one_replica,
        )
