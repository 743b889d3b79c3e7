"""The loops over bytes and records. Each is called once for a buffer, a batch or a pull, and decides no rule.

The modules are Python, which Cython compiles with its own checks off. So every length and index that comes
from input is checked here, in the open. Uncompiled, Python checks them all again, which makes the same source
the oracle for the compiled build.

Read `raw.py` first: it has the few operations that all the others are made of. A module's `.pxd` file names
what it takes from its neighbours, and declares what they may call without going through Python.
"""
