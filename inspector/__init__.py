"""Log analysis, reports and the dashboard.

The names exported here are the Python API. Every module below is internal, and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from engine.errors import UserError

if TYPE_CHECKING:
    from inspector.api import Finding, Report, RequestResult, SkippedRecord, analyze
else:

    def __getattr__(name: str) -> object:
        # On first use, as every command imports this package.
        if name not in __all__:
            raise AttributeError(f"module 'inspector' has no attribute {name!r}")
        return getattr(import_module("inspector.api"), name)


__all__ = ["Finding", "Report", "RequestResult", "SkippedRecord", "UserError", "analyze"]
