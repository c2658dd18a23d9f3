"""A tool's schema as Lark rules in a model's notation, and what they match as JSON.

Properties may come in any order, since a fixed one would lose those that a model brings up late.
What a notation cannot enforce, such as a string's pattern, is written in it as JSON, which can.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any

from magus_runtime.llm import json_schemas
from magus_runtime.llm.json_schemas import Schema

QUOTE = "\udcff"  # stands for the token that delimits strings, and is in no valid text
Fits = Callable[[str, str], bool]  # whether a text matches a Lark grammar

_MAX_PROPERTIES = 64  # each has a bit in a rule's parameter
_KEY = r'[^\x00-\x1f"\\<>{}\[\],:]+'
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "discriminator"}
_ANNOTATIONS |= {"$defs", "definitions", "$schema", "$id", "$comment", "readOnly", "writeOnly"}
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}  # which templates print
_TYPES = {
    "string": (str,),
    "number": (int, float),
    "integer": (int,),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
_ENFORCED = {
    "string": {"type", "minLength", "maxLength"},
    "array": {"type", "items", "minItems", "maxItems"},
    "object": {"type", "properties", "required", "additionalProperties"},
}


def literal(text: str) -> str:
    return json.dumps(text) if text else ""


class JsonArguments:
    """`{"city": "Oslo", "days": [1, 2]}`. Its `rules` start at `start`, and share that prefix."""

    _comma, _colon = ", ", ": "

    def __init__(self, schema: Mapping[str, Any], start: str, quote_token: int | None) -> None:
        # Each part of it can then be compiled alone, with the whole as its one definition.
        whole = {k: v for k, v in json_schemas.for_grammar(schema).items() if k != "$id"}
        moved = re.sub(r'("\$ref": "#)(?=["/])', r"\1/$defs/root", json.dumps(whole))
        self._definitions = {"$defs": {"root": (root := json.loads(moved))}}
        self.start, self._quote = start, f"<[{quote_token}]>"
        self.rules: list[str] = []
        self._names: dict[str, str] = {}  # of the rules, by their schema or their body
        self._numbers = count()
        found = list(self._alternatives({"$ref": root["$ref"]} if "$ref" in root else root))
        self._object = found[0] if len(found) == 1 and self._is(found[0], "object") else None
        body = self._arguments(self._object) if self._object else self._json(root)
        self.rules.append(f"{start}: {body}")

    def as_json(self, text: str, fits: Fits) -> str:
        return text

    def _arguments(self, schema: Schema) -> str:
        return self._spelled(schema)

    def _value(self, schema: Schema) -> str:
        if (key := json.dumps(schema)) not in self._names:
            name = self._names[key] = self._new_name()  # first, as it may refer to itself
            self.rules.append(
                f"{name}: {' | '.join(map(self._spelled, self._alternatives(schema)))}"
            )
        return self._names[key]

    def _spelled(self, schema: Schema) -> str:
        comma = literal(self._comma)
        if self._is(schema, "object"):
            return f'"{{" {self._members(schema, self._member, comma)} "}}"'
        if self._is(schema, "array"):
            fewest, most = schema.get("minItems", 0), schema.get("maxItems")
            if most != 0 and any(self._alternatives(items := schema.get("items", True))):
                item, more = self._value(items), "" if most is None else most - 1
                rest = f"({comma} {item}){{{max(0, fewest - 1)},{more}}}" * (more != 0)
                return f'"[" ({item} {rest}){"?" * (fewest == 0)} "]"'
        return self._json(schema)

    def _member(self, key: str, schema: Schema) -> str:
        return f'"\\"" {key} {literal(chr(34) + self._colon)} {self._value(schema)}'

    def _members(self, schema: Schema, member: Callable[[str, Schema], str], comma: str) -> str:
        """Each listed property at most once, and each required one before any unlisted one."""
        listed, required = schema.get("properties", {}), set(schema.get("required", ()))
        names = [name for name in listed if any(self._alternatives(listed[name]))]
        names.sort(key=lambda name: name not in required)
        own = [self._rule(member(literal(name), listed[name])) for name in names]
        rest = self._new_name()
        first = [f"{rule} {rest}::{1 << bit:#x}" for bit, rule in enumerate(own)]
        later = [
            f"{comma} {rule} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, rule in enumerate(own)
        ]
        if_complete = f" %if is_ones([0:{len(required)}])" * bool(required)
        if any(self._alternatives(others := schema.get("additionalProperties", True))):
            unlisted = f" & ~({' | '.join(map(literal, listed))})" if listed else ""
            self.rules.append(f"{rest.upper()}: /{_KEY}/{unlisted}")
            other = self._rule(member(rest.upper(), others))
            if not own:
                return f"({other} ({comma} {other})*)?"
            first += [] if required else [f"{other} {rest}::0x0"]
            later.append(f"{comma} {other} {rest}::_{if_complete}")
        if not own:
            return ""
        self.rules.append(f"{rest}::_: " + "\n | ".join([f'""{if_complete}', *later]))
        return self._rule(" | ".join(first)) + "?" * (not required)

    def _is(self, schema: Schema, kind: str) -> bool:
        """Of that type, and with no keyword that these rules would not enforce."""
        if schema.get("type") != kind or not schema.keys() <= _ENFORCED[kind]:
            return False
        listed = schema.get("properties", {})
        return (
            not isinstance(schema.get("items"), list)
            and len(listed) <= _MAX_PROPERTIES
            and listed.keys() >= set(schema.get("required", ()))
            and all(re.fullmatch(_KEY, name) for name in listed)
        )

    def _alternatives(
        self, given: Schema, seen: set[int] | None = None
    ) -> Iterator[dict[str, Any]]:
        """Where it can be told, each has one type or is one value."""
        seen = seen or set()  # references may reach one schema in exponentially many ways
        if given is False or id(given) in seen:
            return
        seen.add(id(given))
        schema = {} if given is True else {k: v for k, v in given.items() if k not in _ANNOTATIONS}
        kinds = schema.get("type", "object" if "properties" in schema else list(_TYPES))
        kinds = [kinds] if isinstance(kinds, str) else kinds
        if schema.keys() == {"$ref"} and (
            (found := json_schemas.target(schema["$ref"], self._definitions)) is not None
        ):
            yield from self._alternatives(found, seen)
        elif schema.keys() in ({"anyOf"}, {"oneOf"}):  # llguidance takes only a disjoint `oneOf`
            for branch in schema.get("anyOf") or schema["oneOf"]:
                yield from self._alternatives(branch, seen)
        elif schema.keys() - {"type"} in ({"enum"}, {"const"}):
            for value in schema.get("enum", [schema.get("const")]):
                if any(type(value) in _TYPES[kind] for kind in kinds):
                    yield {"const": value}
        elif any(schema.keys() <= keywords for keywords in _ENFORCED.values()):
            yield from (schema | {"type": kind} for kind in kinds)
        else:
            yield schema

    def _json(self, schema: Schema) -> str:
        separators = {"item_separator": self._comma, "key_separator": self._colon}
        options = {"x-guidance": {"whitespace_flexible": False} | separators}
        refers = '"$ref"' in json.dumps(schema)
        return "%json " + json.dumps(schema | (self._definitions if refers else {}) | options)

    def _rule(self, body: str) -> str:
        if body not in self._names:
            self._names[body] = self._new_name()
            self.rules.append(f"{self._names[body]}: {body}")
        return self._names[body]

    def _new_name(self) -> str:
        return f"{self.start}_{next(self._numbers)}"


class BareKeyArguments(JsonArguments):
    """`{city:"Oslo",days:[1,2]}`, with a token for the quote, so that nothing is escaped."""

    _comma, _colon = ",", ":"
    _STRING_OR_KEY = re.compile(
        rf'{QUOTE}([^{QUOTE}]*){QUOTE}|"(?:\\.|[^"\\])*"|(?<=[{{,])({_KEY})(?=:)'
    )

    def as_json(self, text: str, fits: Fits) -> str:
        def quoted(found: re.Match[str]) -> str:
            return found[0] if found.lastindex is None else _string(found[found.lastindex])

        return self._STRING_OR_KEY.sub(quoted, text)

    def _spelled(self, schema: Schema) -> str:
        if isinstance(text := schema.get("const"), str) and len(schema) == 1:
            return f"{self._quote} {literal(text)} {self._quote}"
        if self._is(schema, "string"):
            return f"{self._quote} /{_any_text(schema)}/ {self._quote}"
        return super()._spelled(schema)

    def _member(self, key: str, schema: Schema) -> str:
        return f'{key} ":" {self._value(schema)}'


class TaggedArguments(JsonArguments):
    """`<parameter=city>`, the value and `</parameter>`, each on a line. Strings have no quotes."""

    _END = "\n</parameter>\n"
    _PARAMETER = re.compile(r"<parameter=([^>]*)>\n(.*?)\n?</parameter>\n", re.DOTALL)

    def as_json(self, text: str, fits: Fits) -> str:
        if not self._object:
            return text
        listed, others = (
            self._object.get("properties", {}),
            self._object.get("additionalProperties"),
        )
        members, at = [], 0
        while found := self._PARAMETER.match(text, at):
            schema = listed.get(found[1], True if others is None else others)
            value, at = found[2], found.end()
            texts, free, typed = self._by_spelling(schema)
            if not free and value not in texts:
                end = text.index(self._END, found.start(2))  # JSON's strings may hold the tag
                value, at = text[found.start(2) : end], end + len(self._END)
                value = _FROM_PYTHON.get(value, value)
            else:
                spelled = _FROM_PYTHON.get(value, value)
                may_be_typed = typed and value not in texts and not value.startswith('"')
                is_typed = may_be_typed and fits(spelled, f"start: {self._json({'anyOf': typed})}")
                value = spelled if is_typed else _string(value)
            members.append(f"{_string(found[1])}: {value}")
        return f"{{{', '.join(members)}}}"

    def _arguments(self, schema: Schema) -> str:
        return self._members(schema, self._parameter, "")

    def _parameter(self, key: str, schema: Schema) -> str:
        texts, free, typed = self._by_spelling(schema)
        if free:  # any other value is then told from a string by its text
            line_break = "\\n" + "?" * (free.keys() == {"type"})
            ending = "<\\/parameter>"
            name = self._new_name()
            self.rules.append(
                f"{name.upper()}: /{_any_text(free)}{line_break}{ending}\\n/"
                f" & ~/(?s:.*){ending}(?s:..+)/"
            )
            return f'"<parameter=" {key} ">\\n" {name.upper()}'
        values = [literal(text + self._END) for text in texts]
        others = list(map(self._spelled, typed))
        others += ['"True"', '"False"'] * ({"type": "boolean"} in typed)
        others += ['"None"'] * ({"type": "null"} in typed or {"const": None} in typed)
        values += [f"{each} {literal(self._END)}" for each in others]
        return f'"<parameter=" {key} ">\\n" {self._rule(" | ".join(values))}'

    def _by_spelling(self, schema: Schema) -> tuple[list[str], Schema, list[Schema]]:
        """Its listed strings, its free string if it has one, and what is written as JSON."""
        texts, free, typed = [], None, []
        for each in self._alternatives(schema):
            text = each.get("const") if len(each) == 1 else None
            if isinstance(text, str) and "</parameter>" not in text:
                texts.append(text)
            elif self._is(each, "string"):
                free = free or each
            else:
                typed.append(each)
        return texts, free, typed


def _any_text(schema: Schema) -> str:
    return f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
