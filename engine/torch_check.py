"""The program can be installed without torch. Whatever runs a model asks here first."""

from importlib.util import find_spec

from engine.errors import UserError


def require_torch(way_out: str = "") -> None:
    """Does not import it. `way_out` is a sentence on what works without it."""
    if find_spec("torch") is None:
        raise UserError(
            f"Running a model needs torch, which is not installed. Run `pip install torch`. {way_out}".strip()
        )
