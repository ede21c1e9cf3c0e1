"""numpy, imported when it is first used: that takes a tenth of a second, which a first frame can do without."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["np"]

if TYPE_CHECKING:
    import numpy as np
else:

    class _OnFirstUse:
        # The standard library's LazyLoader is not safe between threads before Python 3.12.
        def __getattr__(self, name: str) -> object:
            value = vars(self)[name] = getattr(importlib.import_module("numpy"), name)
            return value

    np = _OnFirstUse()
