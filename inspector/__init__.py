"""Log analysis, reports and the dashboard.

The names exported here are the Python API. Every module below is internal, and may change in any release.
"""

# Every command imports this package before it can handle Ctrl-C, so it imports nothing, not even `typing`.
TYPE_CHECKING = False

if TYPE_CHECKING:
    from engine.errors import UserError
    from inspector.api import Finding, Report, RequestResult, SkippedRecord, analyze
    from inspector.capturing.capture import Capture, capture
else:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name not in __all__:
            raise AttributeError(f"module 'inspector' has no attribute {name!r}")
        homes = {"usererror": "engine.errors", "capture": "inspector.capturing.capture"}
        return getattr(import_module(homes.get(name.lower(), "inspector.api")), name)


__all__ = ["Capture", "Finding", "Report", "RequestResult", "SkippedRecord", "UserError", "analyze", "capture"]
