"""AWS's SigV4 signature covers the Host, so a request that was signed for the proxy is signed anew for the upstream.

That lends nothing: the client must first have signed the same request with the same key, and its time is kept.
"""

import hmac
import re
from collections.abc import Iterator
from typing import Any

from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

ALGORITHM = "AWS4-HMAC-SHA256"
_SIGNED = re.compile(
    ALGORITHM + r" Credential=(?P<key_id>[^/]+)/\d{8}/(?P<region>[^/]+)/(?P<service>[^/]+)/aws4_request, *"
    r"SignedHeaders=(?P<headers>[^,]+), *Signature=(?P<signature>[0-9a-f]{64})"
)
_UNKNOWN_KEY = (
    "its key is neither in the proxy's environment nor in its AWS files. For SSO or a role, first run "
    '`eval "$(aws configure export-credentials --format env)"`'
)


class CannotSign(Exception):
    """Its message is the reason."""


def signed_region(authorization: str) -> str | None:
    return signed["region"] if (signed := _SIGNED.fullmatch(authorization)) else None


def signed_anew(method: str, target: str, headers: CIMultiDictProxy[str], body: object, url: URL) -> str:
    """The Authorization header for `url`, of a request that came for the path and query `target`."""
    signed = _SIGNED.fullmatch(headers["Authorization"])
    if not signed or "X-Amz-Date" not in headers or not isinstance(body, bytes):
        raise CannotSign("its signature is of an unknown form, or its body is too large")
    try:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest
    except ImportError:
        raise CannotSign("that needs botocore. Run `pip install botocore` beside prefix-inspect") from None

    def signature(credentials: Any, sent: CIMultiDict[str], address: str) -> str:
        request = AWSRequest(method, address, data=body)
        request.context["timestamp"] = sent["X-Amz-Date"]
        for name in signed["headers"].split(";"):
            request.headers[name] = ",".join(sent.getall(name, ()))
        signer = SigV4Auth(credentials, signed["service"], signed["region"])
        # The client chose them, and other SDKs sign some that botocore would leave out.
        signer.headers_to_sign = lambda _: request.headers
        return str(signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request))

    passed = headers.copy()
    passed["Host"] = url.host_port_subcomponent or ""
    for credentials in _stored_credentials():
        if credentials.access_key == signed["key_id"] and hmac.compare_digest(
            signature(credentials, headers.copy(), f"http://proxy{target}"), signed["signature"]
        ):
            return signed[0][: signed.start("signature")] + signature(credentials, passed, str(url))
    raise CannotSign(_UNKNOWN_KEY)


def _stored_credentials() -> Iterator[Any]:
    """Not botocore's whole chain: a request must not make us run a program, or ask a metadata address."""
    from botocore.credentials import Credentials, EnvProvider
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    try:
        if from_environment := EnvProvider().load():
            yield from_environment
        for profile in Session().full_config["profiles"].values():
            if "aws_secret_access_key" in profile:
                yield Credentials(profile.get("aws_access_key_id"), profile["aws_secret_access_key"])
    except (BotoCoreError, RuntimeError):
        raise CannotSign("the proxy's AWS credentials are incomplete, expired or unreadable") from None
