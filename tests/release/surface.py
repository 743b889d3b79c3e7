"""Lists what a build offers: a line for each thing, with its name, a tab, and its traits.

A later build must have every name and every trait. The exception is a trait such as `!topic`, which says that
something is required: it may go, and no new one may come. `0:topic` is a position and `topic=` a keyword.

A release's own code runs this file too, with its own harness/, so it imports nothing from the tests.
"""

import ast
import contextlib
import dataclasses
import enum
import functools
import importlib
import inspect
import json
import pkgutil
import re
import sys
import textwrap
import tomllib
import typing
import urllib.request
from pathlib import Path
from unittest import mock

import cyclopts
import grpc
import msgspec
from prometheus_client.parser import text_string_to_metric_families

import liftmq
from harness import insides
from harness.insides import Request, Status
from harness.wire.link import Link
from liftmq.testing import EmbeddedServer

# A module with no `__all__` offers what it defines, or only its classes if these are results.
MODULES = ["liftmq", "liftmq.aio", "liftmq.testing", "liftmq.pytest_plugin"]
RESULT_MODULES = ["liftmq.client.admin_types", "liftmq.client.admin_growth", "liftmq.protocol.insight"]
MADE_ONLY_BY_THE_SDK = {"Message", "Transaction"}
GRPC_METHODS = """QueryRoute Heartbeat SendMessage QueryAssignment ReceiveMessage AckMessage PullMessage
    ForwardMessageToDeadLetterQueue UpdateOffset GetOffset QueryOffset EndTransaction Telemetry RecallMessage
    NotifyClientTermination ChangeInvisibleDuration SyncLiteSubscription"""


def python_names():
    for module_name in MODULES + RESULT_MODULES:
        module = importlib.import_module(module_name)
        for name in getattr(module, "__all__", None) or [it for it in dir(module) if it[0] != "_"]:
            value = getattr(module, name)
            if isinstance(value, type):
                yield from _class(f"python {module_name}.{name}", value)
            elif callable(value):
                yield f"python {module_name}.{name}", _signature(value)


def _is_offered(name):
    """A release pins less than a build is searched for, so that a class may move and be imported back."""
    parts = name.removeprefix("python ").split(".")
    module = next(it for size in (3, 2, 1) if (it := ".".join(parts[:size])) in MODULES + RESULT_MODULES)
    attribute = parts[module.count(".") + 1]
    value = getattr(sys.modules[module], attribute)
    if module in RESULT_MODULES:
        is_data = dataclasses.is_dataclass(value) or isinstance(value, msgspec.StructMeta | enum.EnumType)
        return is_data and value.__module__ == module
    return hasattr(sys.modules[module], "__all__") or attribute in ("EmbeddedServer", "liftmq_server")


def _class(name, cls):
    own = [each for each in cls.__mro__ if each.__module__.startswith("liftmq")]
    if not own:
        return
    traits = {f"is:{each.__name__}" for each in cls.__mro__ if issubclass(each, Exception)}
    if cls.__name__ not in MADE_ONLY_BY_THE_SDK and not issubclass(cls, enum.Enum):
        traits |= _signature(cls)
    members = {member for each in own for member in (*vars(each), *_attributes(each))}
    protocols = {"__enter__", "__aenter__", "__iter__", "__aiter__", "__next__", "__anext__", "__len__"}
    for member in members:
        value = inspect.getattr_static(cls, member, None)
        if member.startswith("_") and member not in protocols:
            continue
        if isinstance(value, staticmethod | classmethod):
            yield f"{name}.{member}", _signature(getattr(cls, member))
        elif callable(value) and not member.startswith("_"):
            yield f"{name}.{member}", _signature(value, skipped=1)
        else:
            traits.add(f".{member}")
    yield name, traits


@functools.cache
def _attributes(cls):
    """Those of instances. A compiled class has a descriptor for each, and so needs no search."""
    found = set(inspect.get_annotations(cls))
    if inspect.isfunction(init := vars(cls).get("__init__")):
        with contextlib.suppress(OSError):  # A generated one has no source.
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(init)))):
                is_stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
                if is_stored and getattr(node.value, "id", None) == "self":
                    found.add(node.attr)
    return found


def _uncompiled(method):
    """mypyc leaves out a signature whose defaults are not literals. The wheel has the source too."""
    cls = method.__objclass__
    source = Path(sys.modules[cls.__module__].__file__).with_name(f"{cls.__module__.rpartition('.')[2]}.py")
    body = ast.parse(source.read_text("utf-8")).body
    for name in (cls.__name__, method.__name__):
        node = [each for each in body if getattr(each, "name", None) == name][-1]
        body = node.body
    arguments, blank = node.args, ast.Constant(None)
    arguments.defaults = [blank for _ in arguments.defaults]
    arguments.kw_defaults = [each and blank for each in arguments.kw_defaults]
    for each in ast.walk(arguments):
        each.annotation = None
    return eval(f"lambda {ast.unparse(arguments)}: None")


def _signature(function, skipped=0):
    try:
        parameters = list(inspect.signature(function).parameters.values())[skipped:]
    except ValueError:
        if isinstance(function, type):
            return set()  # It inherits a built-in constructor.
        return _signature(_uncompiled(function), skipped)
    traits = {"awaited" if inspect.iscoroutinefunction(function) else "called"}
    for position, each in enumerate(parameters):
        if each.kind is each.VAR_POSITIONAL:
            traits.add(f"{position}:*")
        elif each.kind is each.VAR_KEYWORD and typing.get_origin(each.annotation) is typing.Unpack:
            (options,) = typing.get_args(each.annotation)
            traits |= {f"{key}=" for key in options.__annotations__}
            traits |= {f"!{key}" for key in options.__required_keys__}
        elif each.kind is each.VAR_KEYWORD:
            traits.add("**")
        elif not each.name.startswith("_"):
            traits |= {f"{position}:{each.name}"} if each.kind is not each.KEYWORD_ONLY else set()
            traits |= {f"{each.name}="} if each.kind is not each.POSITIONAL_ONLY else set()
            traits |= {f"!{each.name}"} if each.default is each.empty else set()
    return traits


def commands(root):
    tables = tomllib.loads(Path(root, "pyproject.toml").read_text())
    project = tables["project"]
    files = [Path(root, each) for each in tables["tool"]["setuptools"].get("script-files", ())]
    scripts = {each.name: f"{insides.SCRIPTS_MODULE}:{each.name}" for each in files if each.is_file()}
    for name, target in project["entry-points"]["pytest11"].items():
        yield f"pytest-plugin {name}", {target}
    for script, target in (scripts | project["scripts"]).items():
        # RocketMQ's scripts have long flags with one dash, which are rewritten before they are parsed.
        short = ["-pc", "-pm", "-bc"]
        with (
            mock.patch.object(cyclopts.App, "__call__", autospec=True, side_effect=SystemExit) as call,
            mock.patch.object(sys, "argv", [script, *short]),
            contextlib.suppress(SystemExit),
        ):
            pkgutil.resolve_name(target)()
        app, rewritten = call.call_args.args
        aliases = dict(zip(rewritten, short, strict=True))
        yield from _command(f"command {script}", app, app.default_parameter, aliases)


def _command(name, app, defaults, aliases):
    traits = set()
    arguments = app.assemble_argument_collection(default_parameter=defaults) if app.default_command else []
    for argument in arguments:
        if argument.children or not argument.parse:
            continue
        flags = [each for each in argument.names if each.startswith("-")]
        traits |= {*flags, *(aliases[each] for each in flags if each in aliases)}
        traits |= {f"${each}" for each in argument.parameter.env_var or ()}
        label = flags[0] if flags else f"{argument.index}:"
        traits |= {f"{label}={choice}" for choice in argument.get_choices() or ()}
        if argument.index is not None:
            traits.add(f"{argument.index}:{argument.field_info.name}")
        if argument.required:
            traits.add(f"!{label}")
    yield name, traits
    for word in app:
        if not word.startswith("-"):
            yield from _command(f"{name} {word}", app[word], defaults, aliases)


def configuration():
    for role, attribute, name, alias in insides.role_keys():
        keyword = f"{attribute}=" if role == "broker" else None  # EmbeddedServer takes it.
        yield f"key {role} {name}", {alias, keyword} - {None}
    for name in insides.serve_keys():
        yield f"key serve {name}", set()
    for path in Path(liftmq.__file__).parent.rglob("*.py"):
        for name in re.findall(r'"(LIFTMQ_[A-Z_]+|NAMESRV_ADDR|[A-Z_]+_HOME)"', path.read_text("utf-8")):
            yield f"environment {name}", set()


def stored():
    for name, shape in insides.STORED.items():
        yield from _shape(f"stored {name}", msgspec.inspect.type_info(shape))


def _shape(name, shape):
    """By the path that leads to a field, since the name of an untagged class is not stored."""
    if isinstance(shape, msgspec.inspect.UnionType):
        for each in shape.types:
            yield from _shape(name, each)
    elif hasattr(shape, "fields"):
        name += f"/{shape.tag}" if getattr(shape, "tag", None) else ""
        is_array = isinstance(shape, msgspec.inspect.NamedTupleType) or getattr(shape, "array_like", False)
        traits = set()
        for position, field in enumerate(shape.fields):
            key = str(position) if is_array else field.encode_name
            traits |= {f"{key}:{kind}" for kind in _kinds(field.type)}
            traits |= {f"!{key}"} if field.required else set()
            yield from _shape(f"{name}.{key}", field.type)
        yield name, traits
    elif inner := getattr(shape, "item_type", None) or getattr(shape, "value_type", None):
        yield from _shape(name, inner)
    elif isinstance(shape, msgspec.inspect.EnumType):
        yield name, {f"{each.name}={each.value}" for each in shape.cls}


def _kinds(shape):
    if isinstance(shape, msgspec.inspect.UnionType):
        return [kind for each in shape.types for kind in _kinds(each)]
    if isinstance(shape, msgspec.inspect.TupleType):
        return [f"({','.join(_kinds(each)[0] for each in shape.item_types)})"]
    if isinstance(shape, msgspec.inspect.CollectionType):
        return [f"[{kind}]" for kind in _kinds(shape.item_type)]
    return [type(shape).__name__.removesuffix("Type").lower()]


def served():
    """Asks a running server, so that only what really answers counts."""
    with EmbeddedServer() as server:
        with liftmq.Producer(server.address) as producer:
            producer.send("orders", "one")
        with liftmq.Consumer(server.address, group="g", topics="orders", start="earliest") as consumer:
            consumer.receive(timeout=60).ack()
            consumer.commit()
            yield from _metrics(server.console_url)
        yield from _routes(server.console_url)
        yield from _grpc_methods(server.grpc_address)
        yield from _requests("broker", server.broker_address)
        yield from _requests("namesrv", server.address)


def _get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as response:
        return response.read().decode()


def _metrics(url):
    for name in insides.broker_metric_names():  # Some show only on a replica.
        yield f"metric {name}", set()
    for family in text_string_to_metric_families(_get(f"{url}/metrics")):
        for sample in family.samples:
            yield f"metric {sample.name}", {family.type, *(f"{label}=" for label in sample.labels)}


def _routes(url):
    for path in ("/", "/healthz", "/readyz", "/metrics", "/api/openapi.json"):
        if _get(url + path):
            yield f"route GET {path}", set()
    for method, path in insides.exporter_routes():
        yield f"exporter {method} {path}", set()
    api = json.loads(_get(f"{url}/api/openapi.json"))

    def fields(schema, prefix, is_input, seen=()):
        if (reference := schema.get("$ref")) and reference not in seen:
            target = api["components"]["schemas"][reference.rpartition("/")[2]]
            yield from fields(target, prefix, is_input, (*seen, reference))
        for each in (*schema.get("anyOf", ()), schema.get("items") or {}):
            yield from fields(each, prefix, is_input, seen) if each else ()
        for key, each in schema.get("properties", {}).items():
            yield f"{prefix}.{key}"
            yield from [f"!{prefix}.{key}"] if is_input and key in schema.get("required", ()) else ()
            yield from fields(each, f"{prefix}.{key}", is_input, seen)

    for path, operations in api["paths"].items():
        for method, operation in operations.items():
            traits = {f"{each['name']}=" for each in operation["parameters"]}
            traits |= {f"!{each['name']}" for each in operation["parameters"] if each["required"]}
            parts = {"body": operation.get("requestBody", {}), "reply": operation["responses"].get("200", {})}
            for prefix, part in parts.items():
                for media, content in part.get("content", {}).items():
                    traits |= {media, *fields(content.get("schema", {}), prefix, prefix == "body")}
            yield f"route {method.upper()} {path}", traits


def _grpc_methods(address):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        for name in GRPC_METHODS.split():
            call = channel.stream_stream(f"/apache.rocketmq.v2.MessagingService/{name}")
            replies = call(iter([b""]), timeout=60)
            with contextlib.suppress(grpc.RpcError):
                list(replies)
            if replies.code() != grpc.StatusCode.UNIMPLEMENTED:
                yield f"grpc {name}", set()


def _requests(role, address):
    """An empty request is enough: a server that knows its code complains of something else."""
    for code in {value for name, value in vars(Request).items() if name.isupper()}:
        with Link(address, 60) as link:
            reply = link.call(code)
        if reply.code != Status.REQUEST_CODE_NOT_SUPPORTED:
            yield f"request {role} {code}", set()


def surface(root):
    """Each name with its traits. `root` holds the build's pyproject.toml."""
    found = {}
    for part in (python_names(), commands(root), configuration(), stored(), served()):
        for name, traits in part:
            found.setdefault(name, set()).update(traits)
    return found


def parse(text):
    rows = [line.partition("\t") for line in text.splitlines()]
    return {name: set(traits.split()) for name, _, traits in rows}


def breaks(released, current):
    """Each way in which `current` fails somebody who relies on `released`."""
    found = [f"{name} is gone" for name in released.keys() - current.keys()]
    for name in released.keys() & current.keys():
        found += [f"{name} has lost {each}" for each in released[name] - current[name] if each[0] != "!"]
        found += [f"{name} now requires {it[1:]}" for it in current[name] - released[name] if it[0] == "!"]
    return sorted(found)


if __name__ == "__main__":
    for name, traits in sorted(surface(sys.argv[1]).items()):
        if not name.startswith("python ") or _is_offered(name):
            print(f"{name}\t{' '.join(sorted(traits))}".rstrip())
