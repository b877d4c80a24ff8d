"""Keeps this machine's paths out of the `kernelry` sdist, and out of the wheel built from it.

pyproject.toml names the packages by folder, which lets pip install a clone or a git URL. Those
folders are not in the sdist, so it requires the packages by name, to be found beside it.
"""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class RequireByName(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name == "sdist" or not Path(self.root, "core").is_dir():
            requirements = self.metadata.core.dependencies
            names = [requirement.partition("@")[0].strip() for requirement in requirements]
            requirements[:] = [f"{name}=={self.metadata.version}" for name in names]
