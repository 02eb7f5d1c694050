"""Python imports this at its start, so the script is watched, and so is every Python process that it starts."""

import importlib
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
_ours = sys.modules.pop(__name__)

# trainspec need not be on the script's path, and what lies beside it must not get there.
_HOME = os.path.normpath(os.path.join(_HERE, *[os.pardir] * 4))
sys.path.insert(0, _HOME)
try:
    try:
        importlib.import_module("trainspec")
    finally:
        del sys.path[0]
    importlib.import_module("trainspec.watch.recorders.start").start()
except Exception as _error:  # In too old a Python, say. Left alone, it could publish, or train unseen.
    _events, _publishes = importlib.import_module("json").loads(os.environ["TRAINSPEC_WATCH"])[:2]
    with open(os.path.join(_events, "unwatched"), "a") as _file:
        _file.write(sys.executable + ": " + repr(_error)[:200] + "\n")
    if not _publishes:
        os._exit(1)

try:
    importlib.import_module(__name__)  # The one that this hides.
except ImportError:
    sys.modules[__name__] = _ours
