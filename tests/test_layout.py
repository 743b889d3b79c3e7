"""What tests/, bench/ and harness/ may import. import-linter holds liftmq's own layers."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imports_in(folder):
    """Each file under `folder` with each module that it imports by its full name."""
    for path in (ROOT / folder).rglob("*.py"):
        name = path.relative_to(ROOT).as_posix()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((name, each.name) for each in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield name, node.module


@pytest.mark.parametrize(
    ("folder", "forbidden"), [("harness", {"tests", "bench"}), ("bench", {"tests"}), ("tests", {"bench"})]
)
def test_tests_and_benchmarks_share_only_the_harness(folder, forbidden):
    found = [(path, module) for path, module in imports_in(folder) if module.partition(".")[0] in forbidden]
    assert [each for each in found if not each[0].startswith("tests/bench/")] == []


def test_the_tests_of_releases_import_only_public_names():
    modules = {module for _, module in imports_in("tests/release") if module.startswith("liftmq")}
    assert modules <= {"liftmq", "liftmq.aio", "liftmq.testing"}
