"""Takes the version, dependencies and extras from conformance/pyproject.toml, and adds this distribution's own."""

import sys
from pathlib import Path

from hatchling.metadata.plugin.interface import MetadataHookInterface

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # Hatchling depends on it.


class FromTheSuite(MetadataHookInterface):
    def update(self, metadata: dict) -> None:
        suite = tomllib.loads(Path(self.root, "conformance/pyproject.toml").read_text("utf-8"))["project"]
        metadata["version"] = suite["version"]
        metadata["dependencies"] = [*self.config["dependencies"], *suite["dependencies"]]
        metadata["optional-dependencies"] = {**suite["optional-dependencies"], **self.config["optional-dependencies"]}
