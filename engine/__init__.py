"""The prefix cache and the model that uses it. Never imports `inspector`.

The names exported here are the Python API. Every module below is internal, and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from engine.errors import RequestError, UserError

if TYPE_CHECKING:
    from engine.llm import LLM, Completion
    from engine.prefix_cache import Lease, PrefixCache
else:

    def __getattr__(name: str) -> object:
        # On first use, as every command imports this package.
        if name not in __all__:
            raise AttributeError(f"module 'engine' has no attribute {name!r}")
        return getattr(import_module("engine.llm" if name in ("LLM", "Completion") else "engine.prefix_cache"), name)


__all__ = ["LLM", "Completion", "Lease", "PrefixCache", "RequestError", "UserError"]
