"""Fills in the templates. Whatever goes into one is escaped, and no page loads anything."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from trainspec.spec.errors import needed

if TYPE_CHECKING:
    from jinja2 import Environment


@functools.lru_cache(maxsize=None)
def _environment() -> Environment:
    jinja = needed("jinja2")
    loader = jinja.PackageLoader(__package__)
    return jinja.Environment(loader=loader, autoescape=True, undefined=jinja.StrictUndefined, trim_blocks=True)


def render(template: str, **values: object) -> str:
    text: str = _environment().get_template(template).render(values)
    # A message may quote a file name that is not valid Unicode.
    return text.encode("utf-8", "backslashreplace").decode("utf-8")
