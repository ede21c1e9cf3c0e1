"""The `prefix_cache` fixture. pytest loads this module in every run, so it imports nothing of ours until then."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from inspector.capturing.capture import Capture


@pytest.fixture
def prefix_cache() -> Iterator["Capture"]:
    """Collects the test's model calls. It has `report()` and `assert_no_findings()`."""
    from inspector.capturing.capture import capture

    with capture() as calls:
        yield calls
