"""The OpenAPI description, made from the endpoints' signatures and docstrings."""

import inspect
from collections.abc import Iterable
from typing import Any

import msgspec

from liftmq.console.api.endpoints import Api, Endpoint
from liftmq.console.http.gate import Problem
from liftmq.version import VERSION


def describe(apis: Iterable[Api], cookie: str) -> dict[str, Any]:
    schemas = _Schemas()
    paths: dict[str, dict[str, Any]] = {}
    for api in apis:
        for endpoint in api.endpoints:
            operation = {"tags": [api.tag], **_operation(endpoint, schemas)}
            paths.setdefault(endpoint.path, {})[endpoint.method.lower()] = operation
    schemes = {
        "basic": {"type": "http", "scheme": "basic", "description": "An AccessKey and its SecretKey."},
        "session": {"type": "apiKey", "in": "cookie", "name": cookie},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "liftmq", "version": VERSION, "description": "Ages and durations are in seconds."},
        "paths": paths,
        "components": {"schemas": schemas.fill_in(), "securitySchemes": schemes},
        "security": [{}, {"basic": []}, {"session": []}],
    }


class _Schemas:
    """msgspec must see every type at once, to name the parts that they share."""

    def __init__(self) -> None:
        self._wanted: list[tuple[Any, dict[str, Any]]] = []

    def of(self, shape: Any) -> dict[str, Any]:
        self._wanted.append((shape, {}))
        return self._wanted[-1][1]

    def as_json(self, shape: Any) -> dict[str, Any]:
        return {"application/json": {"schema": self.of(shape)}}

    def fill_in(self) -> dict[str, Any]:
        shapes = [shape for shape, _ in self._wanted]
        schemas, components = msgspec.json.schema_components(
            shapes, ref_template="#/components/schemas/{name}"
        )
        for (_, blank), schema in zip(self._wanted, schemas, strict=True):
            blank.update(schema)
        return components


def _operation(endpoint: Endpoint, schemas: _Schemas) -> dict[str, Any]:
    summary, _, description = (inspect.getdoc(endpoint.function) or "").partition("\n\n")
    result = inspect.signature(endpoint.function).return_annotation
    responses: dict[str, Any] = {"default": {"description": "An error.", "content": schemas.as_json(Problem)}}
    if endpoint.media:
        responses["200"] = {"description": "Success.", "content": {each: {} for each in endpoint.media}}
    elif result is None:
        responses["204"] = {"description": "Done."}
    else:
        responses["200"] = {"description": "Success.", "content": schemas.as_json(result)}
    operation: dict[str, Any] = {
        "operationId": endpoint.function.__name__,
        "summary": summary,
        "description": description,
        "parameters": [],
        "responses": responses,
    }
    for name, parameter in endpoint.parameters.items():
        if name == "body":
            operation["requestBody"] = {"required": True, "content": schemas.as_json(parameter.annotation)}
            continue
        is_in_path = f"{{{name}}}" in endpoint.path
        schema = schemas.of(parameter.annotation)
        if not is_in_path and parameter.default is not None:
            schema["default"] = parameter.default
        place = {"in": "path" if is_in_path else "query", "required": is_in_path}
        operation["parameters"].append({"name": name, **place, "schema": schema})
    return operation
