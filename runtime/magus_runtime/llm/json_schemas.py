"""JSON schemas as clients write them, rewritten into what llguidance compiles.

A rewrite may allow less than the schema does, never more. The exception is `uniqueItems`, which no
grammar can express, and which `unique_items.py` enforces beside it.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from itertools import count
from typing import Any
from urllib.parse import unquote

from magus_engines.errors import InputError

Schema = Any  # an object, or a boolean

_ONE_SCHEMA = ("items", "additionalProperties", "additionalItems")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_TABLES = ("properties", "patternProperties", "$defs", "definitions")
_COMBINERS = ("anyOf", "oneOf", "allOf", "$ref")
_FORMATS = "date-time time date duration email hostname ipv4 ipv6 uuid uri".split()  # noqa: SIM905
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_NAME_PATTERNS = {
    "uuid": r"^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$",
    "date": r"^[12][0-9]{3}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])$",
}
_PLAIN_NAME = r"[^\x00-\x1f]"
_MAX_INLINED = 64  # references, which may multiply or never end


def for_grammar(root: Mapping[str, Any]) -> dict[str, Any]:
    """An object with listed properties gets no others unless it asks for them."""
    parts = {id(part) for schema in _all_in(root) for part in _intersected(schema, root)}

    def rewritten(schema: Schema) -> Schema:
        if not isinstance(schema, Mapping):
            return schema
        new = {key: value for key, value in schema.items() if key != "uniqueItems"}
        for key, value in new.items():
            if key in _LISTS and isinstance(value, list):
                value = [v for v in value if key != "anyOf" or not _looks_around(v)] or value
                new[key] = list(map(rewritten, value))
            elif key in _TABLES and isinstance(value, Mapping):
                new[key] = {name: rewritten(each) for name, each in value.items()}
            elif key in _ONE_SCHEMA:
                new[key] = rewritten(value)
        if isinstance(name := new.get("format"), str) and name not in _FORMATS:
            del new["format"]  # such as pydantic's "path", which only describes
            new |= {"format": "uuid"} if name.startswith("uuid") else {}
        if "propertyNames" in new:
            return _with_names(new, _resolved(new.pop("propertyNames"), root))
        listed = new.get("properties") or {}
        is_whole = id(schema) not in parts and new.keys().isdisjoint(_COMBINERS)
        has_room = "properties" in new and new.get("minProperties", 0) <= len(listed)
        if (
            is_whole
            and (has_room or "patternProperties" in new)
            and "additionalProperties" not in new
        ):
            new["properties"] = listed | {n: {} for n in new.get("required", ()) if n not in listed}
            new["additionalProperties"] = False
        return new

    return rewritten(root)


def outline(schema: Schema) -> Schema:
    """Only its types, properties and listed values. Unlike a rewrite, it allows more."""
    if not isinstance(schema, Mapping):
        return schema
    kept = {k: schema[k] for k in ("type", "required", "enum", "const", "$ref") if k in schema}
    for key in ("properties", "$defs", "definitions"):
        if isinstance(table := schema.get(key), Mapping):
            kept[key] = {name: outline(each) for name, each in table.items()}
    kept |= {k: outline(schema[k]) for k in ("items", "additionalProperties") if k in schema}
    if isinstance(branches := schema.get("anyOf") or schema.get("oneOf"), list):
        kept["anyOf"] = list(map(outline, branches))
    return kept


def inlined(root: Schema) -> Schema:
    """To be read, in OpenAPI's style: references are written out, and a type may be `nullable`."""
    numbers = count()

    def written_out(schema: Schema, within: tuple[str, ...]) -> Schema:
        if not isinstance(schema, Mapping):
            return schema
        new, reference = dict(schema), schema.get("$ref")
        if isinstance(reference, str) and reference not in within and next(numbers) < _MAX_INLINED:
            with suppress(LookupError, ValueError, TypeError):  # the grammar names a broken one
                return written_out(target(new.pop("$ref"), root) | new, (*within, reference))
        match new.get("anyOf"), new.get("type"):
            case [dict() as one, {"type": "null"}] | [{"type": "null"}, dict() as one], _:
                del new["anyOf"]
                return written_out(one | new | {"nullable": True}, within)
            case _, [kind, "null"] | ["null", kind]:
                new |= {"type": kind, "nullable": True}
        if isinstance(listed := new.get("properties"), Mapping):
            new["properties"] = {name: written_out(each, within) for name, each in listed.items()}
        return new | ({"items": written_out(new["items"], within)} if "items" in new else {})

    return written_out(root, ())


def without_repeats(value: Any, root: Schema, path: tuple[str | int, ...] = ()) -> Any:
    """In the arrays that the schema wants unique."""
    if isinstance(value, dict):
        return {key: without_repeats(each, root, (*path, key)) for key, each in value.items()}
    if not isinstance(value, list):
        return value
    items = [without_repeats(each, root, (*path, i)) for i, each in enumerate(value)]
    is_unique = is_unique_at(root, path)
    return [each for i, each in enumerate(items) if not (is_unique and each in items[:i])]


def wants_several_unique_items(root: Schema) -> bool:
    return any(s.get("uniqueItems") is True and s.get("minItems", 0) > 1 for s in _all_in(root))


def wants_unique_items(root: Schema) -> bool:
    return any(schema.get("uniqueItems") is True for schema in _all_in(root))


def is_unique_at(root: Schema, path: tuple[str | int, ...]) -> bool:
    """Whether any schema that may apply to the array at these keys and indices says so."""
    found = list(_applying(root, root))
    for step in path:
        found = [s for each in found for child in _at(each, step) for s in _applying(child, root)]
        found = list({id(schema): schema for schema in found}.values())
    return any(schema.get("uniqueItems") is True for schema in found)


def _with_names(schema: dict[str, Any], names: Schema) -> dict[str, Any]:
    names = {} if names is True else {"enum": []} if names is False else dict(names)
    if pattern := _NAME_PATTERNS.get(str(names.get("format")).removesuffix("4")):
        names.setdefault("pattern", pattern)
    for annotation in ("type", "title", "description", "format"):
        names.pop(annotation, None)
    if not names:
        return schema
    listed, values = schema.get("properties", {}), schema.get("additionalProperties", {})
    if "patternProperties" not in schema and names.keys() in ({"enum"}, {"const"}):
        allowed = [n for n in names.get("enum", [names.get("const")]) if isinstance(n, str)]
        own = {n: listed.get(n, values) for n in allowed if listed.get(n, values) is not False}
        return schema | {"properties": own, "additionalProperties": False}
    if names.keys() <= {"minLength", "maxLength"}:
        lengths = f"{int(names.get('minLength', 0))},{names.get('maxLength', '')}"
        names = {"pattern": f"^{_PLAIN_NAME}{{{lengths}}}$"}
    if listed or "patternProperties" in schema or names.keys() != {"pattern"}:
        raise InputError(
            "cannot use the JSON schema: propertyNames can be a list of names, or, in an object "
            "with no listed properties, a pattern or a length"
        )
    return schema | {"patternProperties": {names["pattern"]: values}, "additionalProperties": False}


def _looks_around(schema: Schema) -> bool:
    """As pydantic's pattern for a decimal does, beside a plain number."""
    return isinstance(schema, Mapping) and bool(_LOOKAROUND.search(str(schema.get("pattern"))))


def _all_in(schema: Schema) -> Iterator[Mapping[str, Any]]:
    if isinstance(schema, Mapping):
        yield schema
        for key, value in schema.items():
            if key in _TABLES and isinstance(value, Mapping):
                value = list(value.values())
            if key in (*_ONE_SCHEMA, *_LISTS, *_TABLES):
                for child in value if isinstance(value, list) else [value]:
                    yield from _all_in(child)


def _intersected(schema: Mapping[str, Any], root: Schema) -> list[Mapping[str, Any]]:
    """The schemas that each give only some of an object's properties."""
    num_sources = len(schema.get("allOf", ())) + sum(
        key in schema for key in ("anyOf", "oneOf", "$ref", "properties", "required")
    )
    return list(_applying(schema, root))[1:] if num_sources > 1 else []


def _applying(schema: Schema, root: Schema) -> Iterator[Mapping[str, Any]]:
    """It, and those that it refers to or combines."""
    pending, seen = [schema], set[int]()
    while pending:
        if isinstance(each := pending.pop(), Mapping) and id(each) not in seen:
            seen.add(id(each))
            yield each
            pending += [part for key in ("anyOf", "oneOf", "allOf") for part in each.get(key, ())]
            pending += [target(each["$ref"], root)] if "$ref" in each else []


def _at(schema: Mapping[str, Any], step: str | int) -> list[Schema]:
    if isinstance(step, int):
        items = schema.get("items")
        first = items if isinstance(items, list) else schema.get("prefixItems", [])
        return first[step : step + 1] or [items, schema.get("additionalItems")]
    if step in schema.get("properties", {}):
        return [schema["properties"][step]]
    return [*schema.get("patternProperties", {}).values(), schema.get("additionalProperties")]


def _resolved(schema: Schema, root: Schema) -> Schema:
    return (
        target(schema["$ref"], root) if isinstance(schema, Mapping) and "$ref" in schema else schema
    )


def target(reference: str, root: Schema) -> Schema:
    """None unless it is a JSON pointer into this schema."""
    if not re.match(r"#(/|$)", reference):
        return None
    keys = (unquote(k).replace("~1", "/").replace("~0", "~") for k in reference.split("/")[1:])
    return reduce(lambda it, key: it[int(key) if isinstance(it, list) else key], keys, root)
