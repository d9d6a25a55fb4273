"""A tool's JSON schema: making it from a function, and checking a call's arguments against it."""

import inspect
import json
import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from pydantic import BaseModel, ConfigDict, create_model
from pydantic.fields import FieldInfo
from referencing import Registry

from spa_rl.data.tool_calls import Schema

# Some data sets, such as BFCL, write Python's names.
_JSON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
_JSON_TYPES |= {"list": "array", "tuple": "array"}
_EXAMPLES = {"string": "a", "integer": 1, "number": 1, "boolean": True, "array": []}
_EXAMPLES_BY_FORMAT = {"date": "2024-01-31", "date-time": "2024-01-31T12:00:00", "time": "12:00:00"}
# pydantic keeps names such as `schema` and `json` for itself, and a tool's parameter may have any name.
_FIELD_PREFIX = "parameter_"


def schema_of(function: Callable[..., Any]) -> Schema:
    """Make a function's schema from its annotations and its docstring, in which `Args:` may describe each parameter."""
    return _describe(getattr(function, "__func__", function), inspect.ismethod(function))[0]


def typed_arguments(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Convert arguments to the types that the function declares, such as an `Enum`. A whole number stays whole."""
    model = _describe(getattr(function, "__func__", function), inspect.ismethod(function))[1]
    values = {name.removeprefix(_FIELD_PREFIX): value for name, value in model(**arguments)}
    typed = {key: given if type(values[key]) is float else values[key] for key, given in arguments.items()}
    # Python would pass the `Field` itself for a parameter such as `k: int = Field(5)`.
    parameters = inspect.signature(function).parameters.values()
    return {one.name: values[one.name] for one in parameters if isinstance(one.default, FieldInfo)} | typed


@lru_cache(1024)  # Bounded, since an environment may make new functions for each episode.
def _describe(function: Callable[..., Any], is_method: bool) -> tuple[Schema, type[BaseModel]]:
    # docstring_parser would take `Returns:` out of the description that the model sees, and it raises on loose `Args:`.
    summary, _, about = (inspect.getdoc(function) or "").partition("Args:")
    descriptions = _descriptions_in(about)
    fields: dict[str, Any] = {}
    for one in list(inspect.signature(function, eval_str=True).parameters.values())[is_method:]:
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            continue
        if one.annotation is one.empty:
            raise ValueError(f"the parameter {one.name} of {function.__name__} needs a type")
        kind = one.annotation | None if one.default is None else one.annotation
        default = ... if one.default is one.empty else one.default
        fields[_FIELD_PREFIX + one.name] = kind, default
    aliases = ConfigDict(alias_generator=lambda name: name.removeprefix(_FIELD_PREFIX))
    model = create_model(function.__name__, __config__=aliases, **fields)
    parameters = model.model_json_schema()
    del parameters["title"]
    for name, own in parameters["properties"].items():
        own.pop("title", None)
        own |= {"description": descriptions[name]} if name in descriptions else {}
    described = {"name": function.__name__, "description": summary.strip(), "parameters": parameters}
    return {"type": "function", "function": described}, model


def _descriptions_in(after_args: str) -> dict[str, str]:
    """Read the `Args:` section, which ends at the next line with no indent. A deeper line goes on with its entry."""
    section = re.split(r"\n(?=\S)", after_args)[0]
    entries = re.findall(r"^( +)(\w+)(?: \(.*?\))?: (.+(?:\n\1 +.+)*)", section, re.MULTILINE)
    return {name: " ".join(text.split()) for _, name, text in entries}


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
    """Return a message for the model if its arguments do not fit. Unknown arguments need `additionalProperties`."""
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
        if schema.get("format") in _EXAMPLES_BY_FORMAT:
            return _EXAMPLES_BY_FORMAT[schema["format"]]
        return schema.get("minimum", _EXAMPLES.get(str(schema.get("type")), "a"))

    return dict(example(root | {"type": "object"}))
