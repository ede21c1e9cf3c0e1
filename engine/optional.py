"""The packages that the light install leaves out. Whatever needs one asks here first."""

import shlex
from importlib.util import find_spec

from engine.errors import UserError

# What to give pip, by module. An extra's name would depend on which of our two projects is installed.
REQUIREMENTS = {
    "distributed": "distributed>=2025.1",
    "pyarrow": "pyarrow>=20",
    "torch": "torch>=2.11",
    "transformers": "transformers>=5.17,<6",
}


def is_installed(module: str) -> bool:
    """Does not import it."""
    return find_spec(module) is not None


def require(feature: str, *modules: str, way_out: str = "") -> None:
    """`feature` begins the error's sentence, and `way_out` is a sentence on what works without the modules."""
    if missing := [module for module in modules if not is_installed(module)]:
        command = shlex.join(["pip", "install", *(REQUIREMENTS[module] for module in missing)])
        raise UserError(f"{feature} needs {' and '.join(missing)}. Run `{command}`. {way_out}".strip())


def require_torch(way_out: str = "") -> None:
    require("Running a model", "torch", "transformers", way_out=way_out)
