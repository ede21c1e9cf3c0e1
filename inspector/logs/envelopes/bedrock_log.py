"""Bedrock's model invocation logs. A body is Converse's or the model vendor's own."""

from collections.abc import Iterable, Iterator

from inspector.logs.envelopes.call import Entry, Logged, ModelCall, PassedOver
from inspector.logs.fields import Fields, at_path, label, mapping
from inspector.logs.formats.usage import Usage, count_in
from inspector.logs.request import Caveat

_IN_S3 = Caveat("Bedrock put these bodies in S3, and the log only points to them.", partial=True)


def matches(record: Fields) -> bool:
    return record.get("schema_type") == "ModelInvocationLog"


def read(records: Iterable[Logged]) -> Iterator[Entry]:
    return (_call(place.line, record) for place, record in records)


def _call(line: int, record: Fields) -> Entry:
    if record.get("error_code"):
        return PassedOver.FAILED
    if any(word in str(record.get("model_id")) for word in ("embed", "rerank")):
        return PassedOver.NO_GENERATION
    sent, received = mapping(record.get("input")), mapping(record.get("output"))
    body = mapping(sent.get("input_body_json"))
    rest, read, written = (count_in(sent, f"{kind}input_token_count") for kind in ("", "cache_read_", "cache_write_"))
    prompt = None if rest is None else rest + (read or 0) + (written or 0)
    return ModelCall(
        line,
        # Amazon's own Titan models have that name for a prompt.
        {"prompt": body["input_text"]} if "input_text" in body else body or None,
        received.get("output_body_json"),
        "converse" if str(record.get("operation")).startswith("Converse") else None,
        {"model": record.get("model_id"), "timestamp": record.get("timestamp")},
        Usage(prompt, read, count_in(received, "output_token_count"), written=written),
        caveats=(_IN_S3,) if "input_body_s3_path" in sent and not body else (),
        thread=label(at_path(record, "identity.arn"), "identity.arn"),
        id=label(record.get("request_id"), "requestId"),
        source=record,
    )
