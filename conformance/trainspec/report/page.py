"""The frame and style that every page shares."""

from __future__ import annotations

from html import escape

_STYLE = """
:root { color-scheme: light dark; --rule: #8884; --faint: #8881; }
body { font: 15px/1.45 system-ui, sans-serif; margin: 1.5rem; }
h1 { font-size: 1.5rem; margin: 0 0 1rem; }
table { border-collapse: collapse; }
th, td { border-bottom: 1px solid var(--rule); padding: .35rem .6rem; text-align: left; vertical-align: top; }
pre { background: var(--faint); margin: .5rem 0; overflow-wrap: anywhere; padding: .6rem; white-space: pre-wrap; }
.plot { display: block; max-width: 640px; width: 100%; }
"""


def page(title: str, body_html: str) -> str:
    """A whole document, headed by `title`, that loads nothing. The caller escapes what goes into `body_html`."""
    document = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head>\n"
        f"<body><h1>{escape(title)}</h1>\n{body_html}\n</body></html>\n"
    )
    # A message may quote a file name that is not valid Unicode.
    return document.encode("utf-8", "backslashreplace").decode("utf-8")
