"""Bedrock through the proxy, against a stand-in that verifies signatures by AWS's published steps."""

import hashlib
import hmac
import json
import os
import re
from urllib.parse import quote

import boto3
import pytest
from botocore.exceptions import ClientError

from inspector.sources.proxy import aws_events
from tests.harness import read_lines
from tests.servers import proxy
from tests.stand_in import provider, reply_to

KEYS = {"AKIDOFENVIRONMENT": "made-up-1", "AKIDOFPROFILE": "made-up-2", "AKIDINCODE": "made-up-3"}
MODEL = "arn:aws:bedrock:us-east-1:1:inference-profile/us.anthropic.claude-sonnet-4-5-20250929-v1:0"
ASKED = {"messages": [{"role": "user", "content": [{"text": "Why?"}]}]}
BODY = json.dumps({"anthropic_version": "bedrock-2023-05-31", "messages": [{"role": "user", "content": "Why?"}]})


def refusal(request):
    pattern = r"Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
    key_id, scope, names, signature = re.search(pattern, request.headers["Authorization"]).groups()
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
    canonical = "\n".join(["POST", quote(request.path), "", headers, names, hashlib.sha256(request.body).hexdigest()])
    text = ["AWS4-HMAC-SHA256", request.headers["X-Amz-Date"], scope, hashlib.sha256(canonical.encode()).hexdigest()]
    key = f"AWS4{KEYS[key_id]}".encode()
    for part in (*scope.split("/"), "\n".join(text)):
        key = hmac.digest(key, part.encode(), "sha256")
    return None if key.hex() == signature else 403


def test_signed_calls_pass_and_are_logged_but_no_key_is_lent(tmp_path, monkeypatch):
    for name in os.environ.keys() - {"PATH", "PYTHONPATH"}:
        if not name.startswith(("HF_", "PYTEST")):
            monkeypatch.delenv(name)
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/credentials").write_text("[a]\naws_access_key_id=AKIDOFPROFILE\naws_secret_access_key=made-up-2")
    variables = {"AWS_ACCESS_KEY_ID": "AKIDOFENVIRONMENT", "AWS_SECRET_ACCESS_KEY": "made-up-1"}
    for name, value in {"HOME": str(tmp_path), "AWS_EC2_METADATA_DISABLED": "true", **variables}.items():
        monkeypatch.setenv(name, value)
    session = boto3.Session(region_name="us-east-1")
    with provider(refusal) as server, proxy(server.url, "--log", tmp_path / "log", "--cache", "anthropic") as front:

        def client(key_id, secret=None, **more):
            keys = {"aws_access_key_id": key_id, "aws_secret_access_key": secret or KEYS[key_id], **more}
            return session.client("bedrock-runtime", endpoint_url=front.url, **keys)

        one, other = client("AKIDOFENVIRONMENT", aws_session_token="made-up-token"), client("AKIDOFPROFILE")
        one.invoke_model(modelId="amazon.titan-embed-text-v2:0", body='{"inputText": "Why?"}')["body"].read()
        one.converse(modelId=MODEL, **ASKED)
        list(one.converse_stream(modelId=MODEL, **ASKED)["stream"])
        other.invoke_model(modelId=MODEL, body=BODY)["body"].read()
        list(other.invoke_model_with_response_stream(modelId=MODEL, body=BODY)["body"])
        for stranger in (client("AKIDOFENVIRONMENT", "wrong"), client("AKIDINCODE")):
            with pytest.raises(ClientError, match=r"could not sign.*capture\(\)"):
                stranger.converse(modelId=MODEL, **ASKED)
    lines = read_lines(tmp_path / "log")
    assert ["Done." in json.dumps(line.get("response")) for line in lines] == [True] * 4 + [False] * 2
    assert all("usage" in line["response"] and "%2Fus.anthropic.claude" in line["url"] for line in lines[:4])
    assert "made-up" not in (tmp_path / "log").read_text()


def test_a_stream_that_is_cut_keeps_its_whole_events_and_an_exception_is_an_error():
    _, stream = reply_to("/converse-stream", {})
    events = list(aws_events.events_in(stream))
    assert (len(events), list(aws_events.events_in(stream[:-1]))) == (5, events[:4])
    assert next(aws_events.events_in(stream.replace(b"\x05event", b"\x05error"))) == {"error": True}
