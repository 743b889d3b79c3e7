"""Compiles the modules in `[tool.liftmq] compiled` with mypyc when a wheel is built."""

import ast
import json
import re
import sys
import tempfile
import tomllib
from pathlib import Path

from setuptools import Distribution, Extension, setup
from setuptools.errors import CCompilerError, ExecError, PlatformError

BUILD = Path("build", "setuptools")
LIBRARY = "liftmq._hot"  # liftmq.version looks for this
# The one public class that is compiled. tests/client/test_help.py fails in the compiled build for any other.
DOCUMENTED = ("liftmq.client.messages.message", "Message")


def can_compile() -> bool:
    """Try an empty extension. Only its failure means "no compiler"; any later one fails the build."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.c")
        source.write_text("#include <Python.h>\nPyMODINIT_FUNC PyInit_probe(void) { return NULL; }\n")
        probe = Distribution({"ext_modules": [Extension("probe", [str(source)])]})
        command = probe.get_command_obj("build_ext")
        command.build_lib = command.build_temp = folder
        try:
            probe.run_command("build_ext")
        except (CCompilerError, ExecError, PlatformError, OSError) as error:
            print(
                "liftmq: no C compiler with Python's headers was found, so this build is uncompiled."
                f" It works the same, but more slowly. ({error})",
                file=sys.stderr,
            )
            return False
    return True


def c_doc(node: ast.ClassDef | ast.FunctionDef, signature: str = "") -> str:
    """A docstring as a C literal. CPython reads a signature from a first line that ends in `--`."""
    head = f"{node.name}({signature})\n--\n\n" if signature else ""
    return json.dumps(head + (ast.get_docstring(node) or ""), ensure_ascii=False)


def text_signature(method: ast.FunctionDef) -> str:
    """Such a signature holds no annotations, and only literal defaults. Any other shows as `...`."""
    arguments = method.args
    for each in ast.walk(arguments):
        each.annotation = None
    for defaults in (arguments.defaults, arguments.kw_defaults):
        defaults[:] = [it if isinstance(it, ast.Constant | None) else ast.Constant(...) for it in defaults]
    return "$" + ast.unparse(arguments)


def with_docstrings(code: str, module: str, name: str) -> str:
    """Puts a class's docstrings, which mypyc drops, into the C tables that describe the class.

    They cost nothing at run time, unlike a Python wrapper or subclass. This depends on the layout of mypyc's
    output, so the build fails if a place is not found.
    """

    def fill(table: str, before: str, blank: str, doc: str) -> None:
        nonlocal code
        # From the table's first line, and never past its last.
        place = re.search(rf"(?s)\b{table}(?:\[\])? = \{{(?:(?!\n\}};).)*?{before}({blank})", code)
        if place is None:
            raise RuntimeError(f"mypyc's output has changed: {table} has nothing like {before}{blank}")
        code = code[: place.start(1)] + doc + code[place.end(1) :]

    tree = ast.parse(Path("src", *module.split(".")).with_suffix(".py").read_text("utf-8"))
    (cls,) = [each for each in tree.body if isinstance(each, ast.ClassDef) and each.name == name]
    # mypyc shortens C names as far as it can, but the struct's is always whole.
    struct = f"{module}.{name}Object".replace(".", "___")
    (c_name,) = re.findall(rf"CPyType_(\w+)_template_ = \{{[^}}]*sizeof\({struct}\)", code)
    literal = r'NULL|"(?:[^"\\]|\\.)*"'
    fill(f"CPyType_{c_name}_template_", r"\.tp_doc = PyDoc_STR\(", literal, c_doc(cls))
    for member in cls.body:
        if not isinstance(member, ast.FunctionDef) or member.name.startswith("_"):
            continue
        entry = rf'\{{"{member.name}",[^}}]*?'
        if "property" in map(ast.unparse, member.decorator_list):
            fill(f"{c_name}_getseters", entry, r"NULL(?=, NULL\})", c_doc(member))
        else:
            fill(f"{c_name}_methods", entry + r"PyDoc_STR\(", literal, c_doc(member, text_signature(member)))
    return code


def keep_docstrings(library: Extension) -> None:
    """Compiles an edited copy. Editing in place would make every later build compile it all again."""
    from mypyc.build import write_file

    (source,) = library.sources
    copy = source.removesuffix(".c") + "_documented.c"
    write_file(copy, with_docstrings(Path(source).read_text("utf-8"), *DOCUMENTED))
    library.sources = [copy]


def extensions() -> list[Extension]:
    modules = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["tool"]["liftmq"]["compiled"]
    if not modules or not can_compile():
        return []
    from mypyc.build import mypycify

    paths = [f"src/{module.replace('.', '/')}.py" for module in modules]
    # The build's environment lacks the libraries that only uncompiled modules import.
    options = ["--follow-imports=silent", f"--cache-dir={BUILD / 'mypy'}"]
    built = mypycify([*options, *paths], group_name=LIBRARY, target_dir=str(BUILD / "c"), debug_level="0")
    keep_docstrings(next(each for each in built if each.name.startswith(LIBRARY)))
    if sys.platform == "linux":
        for extension in built:  # Lets the compiler inline one of our functions into another.
            extension.extra_compile_args += ["-fvisibility=hidden", "-fno-plt"]
    return built


def drop_stale_files() -> None:
    """Setuptools packs all that an earlier build left. Keep only the library, which is slow to make."""
    for path in [*BUILD.glob("lib*/**/*"), *BUILD.glob("bdist*/**/*")]:
        if path.is_file() and "__mypyc" not in path.name:
            path.unlink()


# Editable installs stay uncompiled, and reading the metadata needs no compiling.
if "bdist_wheel" in sys.argv:
    drop_stale_files()
    setup(ext_modules=extensions(), options={"build": {"build_base": str(BUILD)}})
else:
    setup()
