"""The variables that tell SDKs where to send their calls, and an environment in which they point at the proxy."""

import configparser
import contextlib
import re
import urllib.request
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from inspector.sources.proxy.routes import ANTHROPIC, BEDROCK

LOOPBACK = "127.0.0.1"
Environment = Mapping[str, str]


class Variable(NamedTuple):
    # Without one, it is only changed where the user has set it: its mere presence changes what some SDK does, or
    # there is no one address.
    default: str | None = None
    # These send calls elsewhere, and the default would outrank them.
    unless: tuple[str, ...] = ()


_OF_AWS = "AWS_ENDPOINT_URL_BEDROCK_RUNTIME"
_AWS_SETTINGS = ("endpoint_url", "use_fips_endpoint", "use_dualstack_endpoint")
_NEEDS_TLS = (
    "boto3 sends a Bedrock API key only over HTTPS, so the calls of AWS's SDKs go around the proxy and are not seen. "
    "In Python, `inspector.capture()` sees them."
)
VARIABLES = {
    "OPENAI_BASE_URL": Variable("https://api.openai.com/v1", ("OPENAI_API_BASE",)),
    "ANTHROPIC_BASE_URL": Variable(ANTHROPIC, ("ANTHROPIC_PROFILE", "LANGSMITH_GATEWAY")),
    "GOOGLE_GEMINI_BASE_URL": Variable("https://generativelanguage.googleapis.com"),
    # LiteLLM's default. LangChain moves there too when a call needs it.
    "DEEPSEEK_API_BASE": Variable("https://api.deepseek.com/beta", ("LANGSMITH_GATEWAY",)),
    "OPENROUTER_API_BASE": Variable("https://openrouter.ai/api/v1"),
    "ANTHROPIC_BEDROCK_BASE_URL": Variable(BEDROCK),
    _OF_AWS: Variable(BEDROCK, tuple(f"AWS_{name.upper()}" for name in _AWS_SETTINGS)),
    **dict.fromkeys(("OPENAI_API_BASE", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE", "DEEPSEEK_BASE_URL"), Variable()),
    **dict.fromkeys(("AZURE_OPENAI_ENDPOINT", "AZURE_API_BASE", "ANTHROPIC_FOUNDRY_BASE_URL"), Variable()),
    **dict.fromkeys(("GEMINI_API_BASE", "GOOGLE_VERTEX_BASE_URL", "ANTHROPIC_VERTEX_BASE_URL"), Variable()),
    "AWS_BEDROCK_RUNTIME_ENDPOINT": Variable(),
}
_ADDRESS = re.compile(
    r"(?P<scheme>https?://)(?P<user>[^/?#]*@)?(?P<host>([\w.-]+|\[[\w:.]+\])(:\d+)?)(?P<rest>[/?].*)?"
)


def destinations(environment: Environment, folder: Path) -> tuple[dict[str, str], list[str]]:
    """Where calls would go without the proxy, by variable; and warnings about the variables that are left alone."""
    given = {name: value for name, value in environment.items() if value}
    if "AWS_ENDPOINT_URL" in given:
        given.setdefault(_OF_AWS, given["AWS_ENDPOINT_URL"])
    # A .env file yields to the environment, so a default there would send a gateway's calls and key to the provider.
    elsewhere = dict.fromkeys(_names_in_env_files(folder), "a .env file") | dict.fromkeys(given, "the environment")
    if _aws_profile(environment).keys() & {*_AWS_SETTINGS, "services"}:
        elsewhere[_OF_AWS] = "the AWS profile"
    found, warnings = {}, []
    for name, (default, unless) in VARIABLES.items():
        others = [other for other in (name, *unless) if other in elsewhere]
        if name == _OF_AWS and "AWS_BEARER_TOKEN_BEDROCK" in elsewhere and not given.get(name, "").startswith("http:"):
            warnings.append(_NEEDS_TLS)
        elif name in given and not (_ADDRESS.fullmatch(given[name]) and given[name].isascii()):
            warnings.append(f"{name} is no http or https address, so calls that use it are not seen.")
        elif name in given:
            found[name] = given[name]
        elif default and not others:
            found[name] = default
        # The calls that another of these variables directs are seen.
        elif others and others[0] not in given.keys() & VARIABLES.keys():
            warnings.append(
                f"Calls that use {name} are not seen, as {elsewhere[others[0]]} sets {others[0]}. "
                f"Export {name} with their address."
            )
    return found, warnings


def redirected(environment: Environment, urls: Mapping[str, str], port_for: Callable[[str], int]) -> dict[str, str]:
    """Only the scheme and the host change, as SDKs look at the path. `port_for` gives the port for an upstream."""
    changed = dict(environment)
    for name, url in urls.items():
        parts = _ADDRESS.fullmatch(url)
        assert parts is not None
        port = port_for(parts["scheme"] + parts["host"])
        changed[name] = f"http://{parts['user'] or ''}{LOOPBACK}:{port}{parts['rest'] or ''}"
    if urllib.request.getproxies().keys() - {"no"}:
        for name in ("no_proxy", "NO_PROXY"):
            hosts = environment.get(name) or environment.get(name.swapcase())
            changed[name] = hosts if hosts == "*" else ",".join(filter(None, (hosts, LOOPBACK)))
    return changed


def aws_region(environment: Environment) -> str | None:
    from_variables = environment.get("AWS_REGION") or environment.get("AWS_DEFAULT_REGION")
    return from_variables or _aws_profile(environment).get("region")


def _aws_profile(environment: Environment) -> Mapping[str, str]:
    config, name = configparser.RawConfigParser(), environment.get("AWS_PROFILE") or "default"
    with contextlib.suppress(configparser.Error, ValueError, RuntimeError):
        config.read(Path(environment.get("AWS_CONFIG_FILE") or "~/.aws/config").expanduser())
    return next((config[section] for section in (f"profile {name}", name) if section in config), {})


def _names_in_env_files(folder: Path) -> list[str]:
    """Loaders look in the folder, and some then go up to the nearest `.env`."""
    nearest = next((parent / ".env" for parent in (folder, *folder.parents) if (parent / ".env").is_file()), None)
    names = []
    for file in filter(None, (nearest, *folder.glob(".env.*"))):
        if file.is_file() and file.suffix not in (".example", ".sample", ".template"):
            with contextlib.suppress(OSError):
                names += re.findall(r"(?m)^ *(?:export +)?(\w+) *= *[\"']?[^\s\"'#]", file.read_text(errors="replace"))
    return names
