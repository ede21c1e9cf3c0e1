"""Where the forwarder sends a request. Each port that it listens on has one upstream, which is fixed at its start."""

import re

from msgspec import Struct

ANTHROPIC = "https://api.anthropic.com"
BEDROCK = "https://bedrock-runtime.REGION.amazonaws.com"
_BEDROCK_AGENTS = "https://bedrock.REGION.amazonaws.com/anthropic"
# No bucket's or customer's host under amazonaws.com has this form.
_REGION = re.compile(r"[a-z]{2}(-[a-z]+){1,2}-\d{1,2}")
# An address that ends in its API's version stands for the client's /v1.
_VERSIONED = re.compile(r"//.*/v\d\w*(/openai)?$")


class Route(Struct, frozen=True):
    # The socket that listens for it.
    descriptor: int
    upstream: str
    # Bedrock's, for a request whose signature names none.
    region: str | None = None
    # Whether its clients were given the upstream's own path, which may hold a secret.
    has_whole_path: bool = False

    def url(self, target: str, signed_region: str | None = None) -> str | None:
        """Only the path, the query and Bedrock's region are the client's, so it cannot choose another host.

        None if the region is needed, and unknown.
        """
        upstream = self.upstream.rstrip("/")
        if upstream == BEDROCK:
            region = signed_region or self.region or ""
            if not _REGION.fullmatch(region):
                return None
            # Given no base URL, Anthropic's SDK sends its APIs for managed agents there.
            upstream = _BEDROCK_AGENTS if target.startswith("/v1/") else upstream
            upstream = upstream.replace("REGION", region)
        if target.startswith("/v1/") and _VERSIONED.search(upstream):
            target = target.removeprefix("/v1")
        # Vercel's AI SDK adds the version only if it sees Anthropic's own address.
        if upstream == ANTHROPIC and target.startswith(("/messages", "/files", "/skills")):
            target = f"/v1{target}"
        return f"{upstream}/{target.removeprefix('/')}"
