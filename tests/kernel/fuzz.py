"""Builds the kernel with AddressSanitizer, and runs its tests and then random inputs on that build.

    python -m tests.kernel.fuzz SECONDS [FIRST_SEED]

It needs gcc. A failure names its seed, which FIRST_SEED runs again.
"""

import itertools
import os
import random
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
_SEED_FILE = (
    "LIFTMQ_FUZZ_SEED_FILE"  # Set in the process that fuzzes. The sanitizer ends it with no traceback.
)
_GCC = ("gcc", "-shared", "-fPIC", "-O1", "-g1", "-fwrapv", "-fsanitize=address", "-fno-omit-frame-pointer")


def build(source):
    """A copy of the package in which only the kernel is compiled."""
    shutil.copytree(ROOT / "src/liftmq", source / "liftmq", ignore=shutil.ignore_patterns("__pycache__"))
    directives = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["liftmq"][
        "cython-directives"
    ]
    options = ["-3", "-I", source, "-X", ",".join(f"{name}={value}" for name, value in directives.items())]

    def compile_module(path):
        subprocess.run([sys.executable, "-m", "cython", *options, path], check=True)
        library = path.with_suffix(sysconfig.get_config_var("EXT_SUFFIX"))
        subprocess.run(
            [*_GCC, "-I", sysconfig.get_path("include"), path.with_suffix(".c"), "-o", library], check=True
        )

    modules = [
        path for path in (source / "liftmq/kernel").glob("*.py") if path.stem not in ("__init__", "raw")
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_module, modules))


def fuzz(seconds, first_seed):
    from tests.kernel.checks import CHECKS
    from tests.kernel.oracle import IS_COMPILED

    assert IS_COMPILED
    deadline = time.monotonic() + seconds
    for seed in itertools.count(first_seed):
        Path(os.environ[_SEED_FILE]).write_text(str(seed))
        for check in CHECKS:
            check(random.Random(seed))
        if time.monotonic() > deadline:
            print(f"seeds {first_seed} to {seed} passed under AddressSanitizer")
            return


def main(seconds, first_seed=None):
    first_seed = first_seed or str(random.getrandbits(48))
    if _SEED_FILE in os.environ:
        return fuzz(float(seconds), int(first_seed))
    with tempfile.TemporaryDirectory() as folder:
        build(Path(folder))
        seed_file = Path(folder, "seed")
        environment = os.environ | {
            "LD_PRELOAD": subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip(),
            "ASAN_OPTIONS": "detect_leaks=0",  # Python does not free all when it exits.
            "PYTHONMALLOC": "malloc",  # In Python's own pools, an overrun would land in the next object.
            "PYTHONPATH": folder,
            _SEED_FILE: str(seed_file),
        }
        for command in (
            ("pytest", "-q", "--capture=sys", "tests/kernel"),
            (__spec__.name, seconds, first_seed),
        ):
            if subprocess.run([sys.executable, "-m", *command], cwd=ROOT, env=environment).returncode != 0:
                return f"failed at seed {seed_file.read_text()}" if seed_file.exists() else "the tests failed"
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
