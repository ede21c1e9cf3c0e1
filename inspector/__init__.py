"""Log analysis, reports and the dashboard.

The names exported here are the Python API. Every module below is internal, and may change in any release.
"""

# Every command imports this package before it can handle Ctrl-C, so it imports nothing, not even `typing`.
TYPE_CHECKING = False

if TYPE_CHECKING:
    from engine.errors import UserError
    from inspector.api import Finding, Report, RequestResult, SkippedRecord, analyze
else:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name not in __all__:
            raise AttributeError(f"module 'inspector' has no attribute {name!r}")
        return getattr(import_module("engine.errors" if name == "UserError" else "inspector.api"), name)


__all__ = ["Finding", "Report", "RequestResult", "SkippedRecord", "UserError", "analyze"]
