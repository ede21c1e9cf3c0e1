"""API keys, and the cache partition that each decides."""

import hmac
from collections.abc import Mapping, Sequence
from pathlib import Path

from engine.errors import UserError
from inspector.server.bodies import ApiError


def read_keys(given: Sequence[str], file: str | None) -> dict[str, str]:
    """Tenants by key. Each entry is TENANT=KEY, or a key alone, which is a tenant of its own."""
    try:
        lines = Path(file).read_text(encoding="utf-8-sig").splitlines() if file else []
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {file}: {getattr(error, 'strerror', 'it is not UTF-8')}.") from error
    entries = [*given, *(line for line in map(str.strip, lines) if line and not line.startswith("#"))]
    if file and not entries:
        raise UserError(f"{file} holds no key. Write one TENANT=KEY on each line.")
    tenants: dict[str, str] = {}
    for number, entry in enumerate(entries, 1):
        name, _, key = (part.strip() for part in entry.partition("="))
        # A key in base64 may end in "=", and must never be taken for a tenant's name, which is shown.
        if not key.strip("="):
            name, key = f"key {number}", entry.strip()
        if not key or not name or "/" in name:
            raise UserError(f"API key {number} is unusable. Write TENANT=KEY, with no / in the tenant's name.")
        if tenants.setdefault(key, name) != name:
            raise UserError(f"API key {number} is given for two tenants.")
    return tenants


def tenant_of(keys: Mapping[str, str], authorization: str) -> str | None:
    """None where no keys are configured."""
    scheme, _, offered = authorization.partition(" ")
    sent = offered.strip().encode(errors="replace")
    matches = [tenant for key, tenant in keys.items() if hmac.compare_digest(key.encode(errors="replace"), sent)]
    if keys and not (matches and scheme.lower() == "bearer"):
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        raise ApiError(401, message, "invalid_api_key")
    return matches[0] if keys else None


def partition(tenant: str | None, salt: str | None) -> str | None:
    """A client's salt only divides its own tenant's partition, as no tenant's name has a /."""
    return "/".join(filter(None, (tenant, salt))) or None
