"""What the tests of installing share."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
NO_COMPILER = {"CC": "/no/such/cc"}


def copy_source(copy):
    shutil.copytree(ROOT / "src/liftmq", copy / "src/liftmq", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "bin", copy / "bin")
    for path in ROOT.iterdir():
        if path.is_file():
            shutil.copy(path, copy)
    return copy


def pip(*arguments, **environment):
    return subprocess.run(
        [sys.executable, "-m", "pip", *map(str, arguments)],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
