"""A tool's JSON schema: making it from a function, and checking a call's arguments against it."""

import inspect
import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from pydantic import BaseModel, create_model
from referencing import Registry

from spa_rl.data.tool_calls import Schema

# Some data sets, such as BFCL, write Python's names.
_JSON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
_JSON_TYPES |= {"list": "array", "tuple": "array"}
_EXAMPLES = {"string": "a", "integer": 1, "number": 1, "boolean": True, "array": []}


def schema_of(function: Callable[..., Any]) -> Schema:
    """From its annotations and its docstring, in which `Args:` may describe each parameter."""
    return _describe(getattr(function, "__func__", function), inspect.ismethod(function))[0]


def typed_arguments(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """In the types that the function declares, such as an `Enum` or a dataclass. A whole number stays whole."""
    typed = _describe(getattr(function, "__func__", function), inspect.ismethod(function))[1](**arguments)
    return {
        key: given if type(getattr(typed, key)) is float else getattr(typed, key) for key, given in arguments.items()
    }


@cache
def _describe(function: Callable[..., Any], is_method: bool) -> tuple[Schema, type[BaseModel]]:
    # docstring_parser would take `Returns:` out of the description that the model sees, and it raises on loose `Args:`.
    summary, _, about = (inspect.getdoc(function) or "").partition("Args:")
    descriptions = dict(re.findall(r"^\s+(\w+)(?: \(.*?\))?: (.+)$", about, re.MULTILINE))
    fields: dict[str, Any] = {}
    for one in list(inspect.signature(function, eval_str=True).parameters.values())[is_method:]:
        if one.annotation is one.empty:
            raise ValueError(f"the parameter {one.name} of {function.__name__} needs a type")
        fields[one.name] = one.annotation, ... if one.default is one.empty else one.default
    model = create_model(function.__name__, **fields)
    parameters = model.model_json_schema()
    del parameters["title"]
    for name, own in parameters["properties"].items():
        own.pop("title", None)
        own |= {"description": descriptions[name]} if name in descriptions else {}
    described = {"name": function.__name__, "description": summary.strip(), "parameters": parameters}
    return {"type": "function", "function": described}, model


def validator_of(tool: Schema) -> Any:
    """Raises `ValueError` for a schema that no call could fit."""
    return _validator(json.dumps(tool["function"].get("parameters") or {}))


@cache
def _validator(parameters: str) -> Any:
    schema = json.loads(parameters, object_hook=_with_json_types)
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"its schema is not valid at {error.json_path}: {error.message}") from error
    # With an empty registry, a `$ref` is never fetched from the network.
    return Draft202012Validator(schema, registry=Registry())


def _with_json_types(fields: dict[str, Any]) -> dict[str, Any]:
    kind = fields.get("type")
    if kind == "any":
        del fields["type"]
    elif isinstance(kind, str):
        fields["type"] = _JSON_TYPES.get(kind, kind)
    return fields


def fault_in(arguments: dict[str, Any], tool: Schema) -> str | None:
    """What to tell the model, if its arguments do not fit. Unknown ones need `additionalProperties`."""
    name = tool["function"]["name"]
    validator = validator_of(tool)
    schema = validator.schema
    if missing := [key for key in schema.get("required", ()) if key not in arguments]:
        return f"{name} needs the argument {missing[0]}."
    unknown = [key for key in arguments if key not in schema.get("properties", {})]
    if unknown and not schema.get("additionalProperties"):
        return f"{name} has no argument {unknown[0]}."
    if error := best_match(validator.iter_errors(arguments)):
        what = f"The argument {error.absolute_path[0]}" if error.absolute_path else "The arguments"
        return f"{what} of {name} must fit the schema: {error.message:.500}."
    return None


def example_arguments(tool: Schema) -> dict[str, Any]:
    """The simplest values for the required arguments, for a trial call."""
    root = validator_of(tool).schema

    def example(schema: dict[str, Any]) -> Any:
        if "$ref" in schema:
            return example(root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {}))
        if "anyOf" in schema:
            return example(schema["anyOf"][0])
        if "enum" in schema or "const" in schema:
            return schema.get("const", schema.get("enum", [None])[0])
        if "properties" in schema or schema.get("type") == "object":
            return {key: example(schema.get("properties", {}).get(key, {})) for key in schema.get("required", ())}
        return schema.get("minimum", _EXAMPLES.get(str(schema.get("type")), "a"))

    return dict(example(root | {"type": "object"}))
