"""Fills in this folder's project from the main one, so that versions are listed once."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface

_LEFT_OUT = ("pyarrow>", "torch>", "transformers>")


class Light(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        project = tomllib.loads((Path(self.root).parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]
        metadata.update({name: project[name] for name in metadata["dynamic"] if name in project})
        metadata["dependencies"] = [line for line in project["dependencies"] if not line.startswith(_LEFT_OUT)]
