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
    importlib.import_module("trainspec")
finally:
    del sys.path[0]
_config = importlib.import_module("trainspec.watch.recorders.config").received()
sys.path.append(_config.libraries)  # Last, so that a Python with a wrapt of its own gets that.
try:
    importlib.import_module("wrapt")
finally:
    del sys.path[-1]
importlib.import_module("trainspec.watch.recorders.start").start(_config)

try:
    importlib.import_module(__name__)  # The one that this hides.
except ModuleNotFoundError:
    sys.modules[__name__] = _ours
