"""Values that were logged with `repr`, as pandas, some tracers, vLLM and SGLang do. No code is run."""

import ast
import json
import warnings
from typing import Any

from inspector.logs.files.json_records import parse


def literal(source: str) -> Any:
    """Raises ValueError."""
    try:
        # Python would warn of an unknown escape as if the log were our source.
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(source)
    except (SyntaxError, TypeError, OverflowError, MemoryError, RecursionError) as error:
        raise ValueError("It is no Python literal.") from error


def literal_as_json(source: str) -> Any:
    """With only JSON's types, and within its limit of depth. Raises ValueError."""
    try:
        return parse(json.dumps(literal(source)))
    except TypeError as error:
        raise ValueError("It holds a type that JSON lacks.") from error
