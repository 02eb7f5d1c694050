"""How our commands call pytest."""

from __future__ import annotations

from trainspec.harness.discovery import absent_plugins
from trainspec.spec.requirement import SUITE


def pytest_arguments() -> list[str]:
    """What makes pytest run the installed suite alone, whatever project it is started in."""
    settings = ["-c", str(SUITE / "pytest.ini"), "--rootdir", ".", "--confcutdir", str(SUITE)]
    left_out = [word for name in ["cacheprovider", *absent_plugins()] for word in ("-p", f"no:{name}")]
    return [str(SUITE), *settings, "-p", "trainspec.plugin", *left_out]
