"""Importing this makes the `kernels` package look absent, as it does in the engine's own processes.

Libraries would otherwise ask the Hub for code on a GPU. The commands that a probe starts are not affected.
"""

import sys

sys.modules["kernels"] = None
