from typing import get_args

import msgpack
import pytest

from engine import events as ev
from engine.codec import CodecError, decode_batch, encode_batch


def test_a_batch_is_a_versioned_map_of_tagged_events():
    payload = encode_batch(ev.Batch(1.5, 3, (ev.BlocksHit(7, (1, 2)),)))
    events = [{"type": "BlocksHit", "request": 7, "blocks": [1, 2]}]
    assert msgpack.unpackb(payload) == {"version": 1, "time": 1.5, "step": 3, "events": events}


def test_unknown_tags_and_fields_are_passed_over():
    events = [{"type": "FromTheFuture"}, {"type": "RequestPreempted", "request": 1, "more": True}]
    batch = decode_batch(msgpack.packb({"version": 1, "time": 0.0, "step": 0, "events": events}))
    assert batch.events == (ev.RequestPreempted(1),)


def test_another_version_is_refused_by_number():
    with pytest.raises(CodecError, match="version 2"):
        decode_batch(msgpack.packb({"version": 2}))


WRONG_TYPE = {"version": 1, "time": 0.0, "step": 0, "events": [{"type": "BlocksHit", "request": "x", "blocks": []}]}


@pytest.mark.parametrize("payload", [b"", b"\xc1", msgpack.packb([1, 2]), msgpack.packb(WRONG_TYPE)])
def test_malformed_bytes_are_a_codec_error(payload):
    with pytest.raises(CodecError, match="Malformed"):
        decode_batch(payload)


def test_the_tags_of_format_1_are_all_still_there():
    released = """Loading Ready Failed Snapshot BlocksHit BlocksEvicted BlocksAllocated BlocksStored BlocksDiscarded
    BlocksReleased CacheCleared RequestQueued RequestAdmitted RequestPreempted TokenGenerated RequestFinished
    ChainStored Incomplete ServerCounted RequestReported StepTaught"""
    assert {kind.__struct_config__.tag for kind in get_args(ev.Event)} >= set(released.split())
