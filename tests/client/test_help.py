"""`help()` explains everything that the SDK offers. In the compiled build, setup.py puts that back."""

import ast
import importlib
import inspect
import pydoc
import sys
from pathlib import Path

import pytest

import liftmq
from liftmq import aio
from liftmq.testing import EmbeddedServer

RESULT_MODULES = ["liftmq.client.admin_types", "liftmq.client.admin_growth", "liftmq.protocol.insight"]


def offered():
    yield from (getattr(module, name) for module in (liftmq, aio) for name in module.__all__)
    yield EmbeddedServer
    for module in map(importlib.import_module, RESULT_MODULES):
        classes = inspect.getmembers(module, inspect.isclass)
        yield from (it for name, it in classes if it.__module__ == module.__name__ and name[0] != "_")


def name_of(thing):
    return f"{thing.__module__}.{thing.__name__}"


def definition(thing):
    """From the source, which a compiled wheel holds too. It is the same under both builds."""
    stem = thing.__module__.rpartition(".")[2]
    source = Path(sys.modules[thing.__module__].__file__).with_name(f"{stem}.py").read_text("utf-8")
    (node,) = [each for each in ast.parse(source).body if getattr(each, "name", None) == thing.__name__]
    return node


def public_members(cls):
    """The definitions of its methods and properties, with those that it inherits."""
    own = [each for each in reversed(cls.__mro__) if each.__module__.startswith("liftmq.")]
    nodes = [node for each in own for node in definition(each).body]
    functions = [each for each in nodes if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)]
    return {each.name: each for each in functions if not each.name.startswith("_")}


OFFERED = sorted(set(offered()), key=name_of)
CLASSES = list(filter(inspect.isclass, OFFERED))


@pytest.mark.parametrize("thing", OFFERED, ids=name_of)
def test_help_shows_the_docstring_of_each_class_and_function(thing):
    written = ast.get_docstring(definition(thing))
    assert written
    assert inspect.getdoc(thing) == written
    assert written.splitlines()[0] in pydoc.render_doc(thing, renderer=pydoc.plaintext)


@pytest.mark.parametrize("cls", CLASSES, ids=name_of)
def test_help_shows_each_method_and_property_with_its_docstring_and_arguments(cls):
    page = pydoc.render_doc(cls, renderer=pydoc.plaintext)
    for name, node in public_members(cls).items():
        member, written = getattr(cls, name), ast.get_docstring(node)
        assert written, name
        assert inspect.getdoc(member) == written, name
        assert written.splitlines()[0] in page, name
        if callable(member):
            arguments = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
            assert set(inspect.signature(member).parameters) == arguments - {"cls"}, name
            assert f"{name}(...)" not in page


def test_the_blocking_admin_client_has_the_help_of_the_asyncio_one():
    for name in public_members(aio.Admin).keys() - {"close"}:
        blocking, awaited = getattr(liftmq.Admin, name), getattr(aio.Admin, name)
        assert inspect.getdoc(blocking) == inspect.getdoc(awaited)
        assert inspect.signature(blocking) == inspect.signature(awaited)


@pytest.mark.parametrize("module", [liftmq, aio], ids=lambda it: it.__name__)
@pytest.mark.parametrize("name", ["Producer", "Consumer", "Admin"])
def test_a_client_s_constructor_explains_its_address_and_timeout(module, name):
    text = inspect.getdoc(getattr(module, name).__init__)
    assert "address" in text and "timeout" in text
