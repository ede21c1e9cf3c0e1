"""Makes one log of its files' requests, in the order that they replay."""

from collections.abc import Iterable, Iterator
from io import BytesIO

from msgspec.structs import replace

from engine.errors import UserError
from inspector.logs import times
from inspector.logs.agents import is_agent
from inspector.logs.batch_replies import with_batch_replies
from inspector.logs.chains import with_histories
from inspector.logs.envelopes.call import PassedOver
from inspector.logs.file_reader import FileReader, size_of
from inspector.logs.files.json_records import forget_repeated_items
from inspector.logs.files.paths import Listed, expand
from inspector.logs.formats import hash_trace, metadata, usage
from inspector.logs.log import Log
from inspector.logs.records import ReadOptions, no_tenant
from inspector.logs.replicas import with_replicas, with_restarts
from inspector.logs.request import Hashes, Request, Skipped
from inspector.logs.since import Since
from inspector.logs.store import StoredRequests
from inspector.runtime.progress import Meter, Progress, quiet
from inspector.runtime.spool import is_sorted
from inspector.runtime.workers import Workers


def read_logs(files: Iterable[str | BytesIO | Listed], options: ReadOptions | None = None) -> Log:
    """The log, with all its requests in memory."""
    return store_logs(files, options or ReadOptions(), Workers()).in_memory()


def store_logs(
    files: Iterable[str | BytesIO | Listed],
    options: ReadOptions,
    workers: Workers,
    progress: Progress = quiet,
    since: Since | None = None,
) -> Log:
    """The log, with its requests on disk. It is read whole first, as the order and the template depend on all of it."""
    files = list(files)
    listed = [entry for entry in expand(files) if not since or since.keeps_file(entry.file)]
    if since and not listed:
        raise UserError(f"No file has changed since {since}, of {since.files:,}. Pass an earlier --since.")
    total_bytes = sum(size_of(entry.file) for entry in listed)
    reader = FileReader(options, workers, Meter(progress, "Reading the log"), total_bytes)
    for entry in listed:
        reader.read(entry, has_others=len(listed) > 1)
    for entry in reader.fixed_copies if not (reader.requests or reader.promptless) else ():
        reader.other_files.remove(reader.name_of(entry.file))
        reader.read(entry, has_others=False)
    workers.run_everywhere(forget_repeated_items)
    reader.drop_duplicates()
    with_zeros = usage.with_zeros([*reader.requests.profile, *reader.promptless.profile])
    requests, promptless = reader.requests.changed(with_zeros), reader.promptless.changed(with_zeros)
    requests, promptless = with_batch_replies(requests, promptless)
    if all(request.proxied for request in requests.profile) and metadata.has_one_usage(requests):
        requests = requests.changed(metadata.as_stubbed)
    shapes, trace_block_size = requests.profile.shapes, None
    if shapes:
        trace_block_size = hash_trace.block_size_of(shapes, reader.block_size or options.block_size)
        if not all(hash_trace.fits(*shape, trace_block_size) for shape in shapes):
            requests = requests.replaced_by(_fitting(requests, trace_block_size, reader.skipped))
    if not (requests or any(request.is_partial for request in promptless.profile)):
        raise reader.refusal()
    representatives = (*requests.profile, *promptless.profile)
    if options.tenant_field and all(no_tenant(options) in request.caveats for request in representatives):
        raise UserError(f"No record has the field '{options.tenant_field}'. Check --tenant-field.")
    requests = with_replicas(requests, options.replica_field, reader.proxy_logs)
    by_time = any(request.time is not None for request in (requests or promptless).profile)
    if by_time:
        requests = requests.changed(times.noted_if_untimed)
    requests, server = with_restarts(with_histories(_in_time_order(requests, progress)))
    log = Log(
        requests=requests,
        skipped=reader.skipped,
        inputs=reader.inputs,
        by_time=by_time,
        trace_block_size=trace_block_size,
        promptless=_in_time_order(promptless, progress),
        unlisted=reader.unlisted,
        other_files=reader.other_files,
        field_hint=None if requests else reader.field_hint(),
        files=reader.files,
        server=server or reader.server,
        is_of_agents=any(map(is_agent, files)),
    )
    return _cut(log, since, requests, promptless) if since else log


def _cut(log: Log, since: Since, requests: StoredRequests, promptless: StoredRequests) -> Log:
    """This comes last, as a later call may take its history or its session from an earlier one."""
    requests = requests.replaced_by(since.later(log.requests))
    promptless = promptless.replaced_by(since.later(log.promptless))
    earlier = since.calls_by_file.copy()
    if not (requests or promptless):
        raise UserError(f"No call was made since {since}, of {earlier.total():,}. Pass an earlier --since.")
    inputs = [given.without(earlier.pop(given.file, 0), PassedOver.EARLIER) for given in log.inputs]
    return replace(log, requests=requests, promptless=promptless, inputs=inputs, since=since)


def _in_time_order(requests: StoredRequests, progress: Progress) -> StoredRequests:
    if is_sorted(keys := times.order_keys(requests.profile.times)):
        return requests
    return requests.replaced_by(Meter(progress, "Sorting by time").over(requests.sorted_by(keys), len(requests)))


def _fitting(requests: Iterable[Request], size: int, skipped: list[Skipped]) -> Iterator[Request]:
    """The records of a hash trace that do not fit its block size go to `skipped`."""
    for request in requests:
        prompt = request.prompt
        if isinstance(prompt, Hashes) and not hash_trace.fits(len(prompt.ids), prompt.num_tokens, size):
            reason = f"{len(prompt.ids):,} hash_ids do not fit {prompt.num_tokens:,} tokens in blocks of {size}."
            skipped.append(Skipped(request.place, reason, request.index))
        else:
            yield request
