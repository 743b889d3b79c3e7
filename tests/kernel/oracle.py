"""The kernel as it is installed, and a second copy that runs from its source, where Python checks bounds."""

import importlib
import importlib.util
import sys
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path

import liftmq.kernel.sends

FOLDER = Path(liftmq.kernel.__file__).parent
IS_COMPILED = not liftmq.kernel.sends.__file__.endswith(".py")
_COPY = "uncompiled_kernel"


class _Copier(SourceFileLoader):
    def get_code(self, fullname):
        return compile(Path(self.path).read_text("utf-8").replace("liftmq.kernel", _COPY), self.path, "exec")

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        package, _, module = name.partition(".")
        if package != _COPY:
            return None
        return importlib.util.spec_from_loader(
            name, cls(name, str(FOLDER / f"{module}.py")), is_package=False
        )


class Kernel:
    """`kernel.sends` is that module of one copy."""

    def __init__(self, package):
        self._package = package

    def __getattr__(self, module):
        return importlib.import_module(f"{self._package}.{module}")


sys.modules[_COPY] = types.ModuleType(_COPY)
sys.modules[_COPY].__path__ = []
sys.meta_path.insert(0, _Copier)
INSTALLED, UNCOMPILED = Kernel("liftmq.kernel"), Kernel(_COPY)


def on_both(function, *arguments):
    """`function(kernel, *arguments)`, which must give the same compiled and uncompiled."""
    result = function(INSTALLED, *arguments)
    if IS_COMPILED:
        assert result == function(UNCOMPILED, *arguments), arguments
    return result
