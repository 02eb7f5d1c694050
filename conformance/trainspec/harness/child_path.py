"""The fork server imports this first, so that it finds the same copy of each package as the process that starts it.

Left alone, it would search the current directory first, and nothing that its parent has added to `sys.path`.
"""

import json
import os
import sys

if "TRAINSPEC_SYS_PATH" in os.environ:
    sys.path[:] = json.loads(os.environ.pop("TRAINSPEC_SYS_PATH"))
