"""Keeps pytest's JUnit XML true to the verdict, and within the schema of Jenkins' xUnit plugin."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Mapping, Sequence
from xml.etree import ElementTree

import pytest

from trainspec.harness.outputs import JUNIT, check_writable, write_output

_NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def _path_in(config: pytest.Config) -> Path | None:
    given = None if config.option.collectonly else getattr(config.option, "xmlpath", None)
    return config.invocation_params.dir / os.path.expanduser(os.path.expandvars(given)) if given else None


def begin(config: pytest.Config) -> None:
    """pytest writes the file as it ends. If it dies first, an earlier run's green file must not stand for this one."""
    path = _path_in(config)
    if path is None:
        return
    check_writable(path, JUNIT)
    if path.is_file() or not path.exists():
        root = ElementTree.fromstring(
            '<testsuites><testsuite name="pytest" tests="0" failures="0" errors="0"/></testsuites>'
        )
        _add_failure(root[0], "The run ended before there was a verdict.")
        _write(root, path)


def finish(config: pytest.Config, problems: Sequence[str], levels: Mapping[str, str]) -> None:
    """Add what fails the run apart from its cases, and the level of each requirement."""
    path = _path_in(config)
    if path is None or not path.is_file():  # A pipe cannot be read back.
        return
    root = ElementTree.parse(path).getroot()
    suite = next(root.iter("testsuite"))
    if suite.find("properties") is None:
        suite.insert(0, ElementTree.Element("properties"))
    for id, level in levels.items():
        ElementTree.SubElement(suite[0], "property", name=id, value=level)
    if problems:
        _add_failure(suite, "\n".join(problems))
    _write(root, path)


def _add_failure(suite: ElementTree.Element, message: str) -> None:
    message = _NOT_IN_XML.sub("?", message)
    test = ElementTree.SubElement(suite, "testcase", classname="trainspec", name="verdict", time="0.000")
    ElementTree.SubElement(test, "failure", message=message).text = message
    for count in ("tests", "failures"):
        suite.set(count, str(int(suite.attrib[count]) + 1))


def _write(root: ElementTree.Element, path: Path) -> None:
    write_output(path, '<?xml version="1.0" encoding="utf-8"?>' + ElementTree.tostring(root, encoding="unicode"))
