"""Whatever a model writes under a schema fits it, as jsonschema judges."""

import json
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pytest
from pydantic import UUID4, BaseModel, Field

from magus import InputError
from magus_engines.models.registry import Checkpoint
from magus_runtime.llm.constraints import Constraints
from magus_runtime.llm.json_schemas import for_grammar
from magus_runtime.llm.messages import ChatTokenizer


class Tree(Enum):
    ASH, ASPEN, ELM = "ash", "aspen", "elm"


class Plot(BaseModel):
    trees: set[Tree] = Field(min_length=2)
    sizes: list[Literal[1, 2]] = Field(min_length=3, max_length=3)


class Wood(BaseModel):
    plots: list[Plot] = Field(min_length=1, max_length=2)
    counts: dict[Tree, bool]
    codes: dict[Annotated[str, Field(min_length=1, max_length=1)], bool] = Field(max_length=1)
    years: set[Annotated[int, Field(ge=1, le=12)]] | None
    price: Decimal = Field(ge=0, le=9)
    map: Path = Field(json_schema_extra={"maxLength": 2})
    id: UUID4


def unique(items, **keys):
    return {"type": "array", "items": items, "uniqueItems": True, "maxItems": 6} | keys


PAIR = {"type": "object", "properties": {"a,": {"type": "boolean"}}, "required": ["a,"]}
SCHEMAS = [
    Wood.model_json_schema(),
    unique({"type": "string", "maxLength": 1}, minItems=4),
    unique({"enum": ['a"]', "a,", "a", 1, 10, None]}, minItems=6),
    unique(PAIR),
    unique(unique({"type": "boolean"}), minItems=5),
    {
        "type": "object",
        "propertyNames": {"pattern": "^[xy]$"},
        "additionalProperties": {"const": 1},
        "maxProperties": 2,
    },
]


@pytest.fixture(scope="module")
def write(tiny_vlm):
    """As a model with fixed tastes, which would repeat itself wherever it may."""
    checkpoint = Checkpoint.open(str(tiny_vlm))
    tokenizer, size = ChatTokenizer(checkpoint), checkpoint.config.decoder.vocab_size
    constraints = Constraints(tokenizer, size)

    def write(schema, seed):
        constraint, tokens = constraints.json(schema), []
        rng = np.random.default_rng(seed)
        tastes = rng.gumbel(size=size)
        for _ in range(3000):
            allowed = np.unpackbits(constraint.mask().view(np.uint8), bitorder="little")[:size]
            moods = rng.gumbel(size=size) * (len(tokens) > 60)
            tokens.append(int(np.where(allowed, tastes + 3 * moods, -np.inf).argmax()))
            if tokens[-1] in tokenizer.end_tokens or constraint.advance(tokens[-1]):
                break
        return json.loads(b"".join(map(constraints.bytes_of, tokens)))

    return write


@pytest.mark.parametrize("schema", SCHEMAS)
def test_what_is_written_fits(write, schema):
    for seed in range(8):
        jsonschema.validate(write(schema, seed), schema)


def test_no_key_is_invented(write):
    assert all(write(SCHEMAS[0], seed).keys() == Wood.model_fields.keys() for seed in range(4))


def test_an_object_stays_open_where_closing_it_would_refuse_what_is_asked():
    a, b = ({"properties": {name: {"const": 1}}, "required": [name]} for name in "ab")
    for schema in [
        {"allOf": [a, b]},
        a | {"anyOf": [b]},
        a | {"$ref": "#/$defs/b", "$defs": {"b": b}},
        a | {"required": ["a", "b"]},
        a | {"minProperties": 2},
        a | {"additionalProperties": True},
        {"type": "object"},
    ]:
        jsonschema.validate({"a": 1, "b": 1}, for_grammar(schema))


@pytest.mark.parametrize(
    "schema",
    [
        unique({"type": "boolean"}, minItems=3),
        {"type": "object", "propertyNames": {"not": {"const": "a"}}},
        {"properties": 3, "allOf": 7},
        {"$ref": "#/$defs/gone", "uniqueItems": True},
    ],
)
def test_what_cannot_be_kept_is_refused(write, schema):
    with pytest.raises(InputError, match="cannot use the JSON schema"):
        write(schema, 0)


class Nothing(BaseModel):
    pass


class Keyed(BaseModel):
    nothing: Nothing
    by_id: dict[UUID4, bool] = Field(min_length=1, max_length=1)
    by_code: dict[Annotated[str, Field(pattern="^[ab]$")], bool] = Field(min_length=1, max_length=1)


def test_keys_fit_their_pydantic_types(write):
    for seed in range(4):
        written = write(Keyed.model_json_schema(), seed)
        assert Keyed.model_validate(written).model_dump(mode="json") == written
