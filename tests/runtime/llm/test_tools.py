"""Function calling in each format, with scripts and random tokens in place of a model."""

import json
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest

from magus import InputError
from magus_runtime.llm.constraints import Constraints
from magus_runtime.llm.json_schemas import inlined
from magus_runtime.llm.messages import Message, Prompt, Tool, ToolCall
from magus_runtime.llm.tools import formats
from magus_runtime.llm.tools.prompts import with_tools
from magus_runtime.llm.tools.reader import ToolGrammar, ToolUse
from tests.helpers.tool_templates import TEMPLATES, Q, tokenizers_of, written


def of(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


STRING, INTEGER, NULL = ({"type": name} for name in ("string", "integer", "null"))
STOP = of(["name"], name=STRING, next={"anyOf": [{"$ref": "#/$defs/Stop"}, NULL]})
TRIP = of(
    ["city"],
    note={"anyOf": [STRING, NULL], "default": None},
    city=STRING | {"description": "Where to."},
    days={"type": "integer", "minimum": 1, "maximum": 30},
    pace={"type": ["string", "null"], "enum": ["slow", "slower", "7"]},
    by_air={"type": "boolean"},
    route={"$ref": "#/$defs/Stop"},
    tags={"type": "array", "items": STRING, "maxItems": 2},
    code={"type": "string", "minLength": 2, "maxLength": 4},
    extra={"type": "object"},
    either={"type": ["integer", "string"]},
) | {"$defs": {"Stop": STOP}}
TOOLS = [Tool("trip", "Plans one.", TRIP), Tool("trip.undo", "", of())]
OSLO = {"city": "Oslo"}


@pytest.fixture(scope="module", params=TEMPLATES)
def model(request, tmp_path_factory):
    ours, stock = tokenizers_of(tmp_path_factory.mktemp("tools"), TEMPLATES[request.param])
    constraints = Constraints(ours, len(stock))

    def grammar(tools=TOOLS, schema=None, **use):
        return ToolGrammar(constraints, ours, ToolUse(tools, tools, **use), schema)

    return SimpleNamespace(form=request.param, tokenizer=ours, stock=stock, grammar=grammar)


def bits(mask):
    return np.unpackbits(mask.view(np.uint8), bitorder="little")


def read(grammar, script, is_cut_off=False):
    """The text and the calls, or None if the grammar does not let a model write that."""
    reader, text, calls = grammar.reader(), "", []
    tokens = grammar.tokenizer.encode_markup(script)
    for index, token in enumerate(tokens):
        if (mask := reader.mask()) is not None and not bits(mask)[token]:
            return None
        is_over = reader.advance(token)
        piece, new = reader.read()
        text, calls = text + piece, calls + [(c.name, json.loads(c.arguments)) for c in new]
        if is_over:
            return (text + reader.rest(), calls) if index + 1 == len(tokens) else None
    may_end = (mask := reader.mask()) is None or bits(mask)[grammar.tokenizer.end_tokens[0]]
    return (text + reader.rest(), calls) if may_end or is_cut_off else None


def test_the_format_is_found_from_what_the_template_does(model):
    assert formats.call_format(model.tokenizer) is getattr(formats, model.form.upper())


def test_a_template_that_hides_the_tools_gets_our_own_format(tmp_path):
    hiding = TEMPLATES["hermes"].replace("{{ t.function | tojson }}", "")
    assert formats.call_format(tokenizers_of(tmp_path, hiding)[0]) is formats.PLAIN


@pytest.mark.parametrize(
    "arguments",
    [
        OSLO,
        {"city": "", "note": None, "days": 30, "by_air": True},
        {"city": ' "Tromsø"\n\\n, {a:1}\t<b>😀\n', "note": "12", "pace": "7"},
        {"city": "null", "pace": "slower", "code": "é\n", "tags": []},
        {"city": "1", "route": {"name": "a:b", "next": {"name": ",c:", "next": None}}},
        {"city": "[]", "tags": ["x]", '"'], "extra": {"a b": [1.5, {"c": None}], "d": "e"}},
        {"city": "a", "either": 5},
        {"city": "a", "either": "5.5"},
    ],
)
def test_arguments_come_back_as_they_were_meant(model, arguments):
    assert read(model.grammar(), written(model.form, "trip", arguments)) == (
        "",
        [("trip", arguments)],
    )


@pytest.mark.parametrize(
    "wrong",
    [
        {"days": 31},
        {"pace": "fast"},
        {"pace": None},
        {"code": "x"},
        {"code": "xxxxx"},
        {"zip": 1},
        {"tags": ["a"] * 3},
        {"route": {"next": None}},
        {"by_air": "perhaps"},
    ],
)
def test_what_does_not_fit_the_schema_cannot_be_written(model, wrong):
    assert read(model.grammar(), written(model.form, "trip", OSLO | wrong)) is None


def test_a_call_needs_a_known_name_and_its_required_arguments(model):
    for name, arguments in ("trip", {"days": 1}), ("trip", {}), ("tri", OSLO), ("trip.undo", OSLO):
        assert read(model.grammar(), written(model.form, name, arguments)) is None


HARD = of(
    ["when", "id", "pair", "kinds", "odd: key"],
    when={"type": "string", "format": "date"},
    id={"type": "string", "pattern": "^[A-C]{2}</parameter>$"},
    pair={"type": "array", "prefixItems": [{"const": "a"}, NULL], "items": False, "minItems": 2},
    kinds={"type": "array", "items": {"enum": ["a", 1, None]}, "uniqueItems": True, "minItems": 1},
    never=False,
) | {"additionalProperties": {"type": "boolean"}}
HARD["properties"]["odd: key"] = {"allOf": [INTEGER, {"minimum": 3}, {"maximum": 5}]}
EASIER = HARD | {"required": HARD["required"][:-1]}
EASIER["properties"] = {k: v for k, v in HARD["properties"].items() if ":" not in k}
EITHER = {"anyOf": [of(["a"], a=NULL), of(["b"], b={"$ref": "#"})]}
NESTED = {"$ref": "#/$defs/Stop", "$defs": {"Stop": STOP}}


@pytest.mark.parametrize("schema", [TRIP, HARD, EASIER, EITHER, NESTED, {"type": "object"}])
def test_whatever_the_masks_allow_parses_and_fits(model, schema):
    grammar = model.grammar([Tool("f", "", schema, True)], is_required=True, is_parallel=False)
    rng, size = np.random.default_rng(0), len(model.stock)
    texts = [model.stock.decode([token]) for token in range(size)]
    weights = np.array([30.0 if t == Q else 8 if t in '"}],:>' else 1 for t in texts])
    end_tag = model.tokenizer.encode_markup("\n</parameter>\n")
    for _ in range(12):
        reader, queued = grammar.reader(), []
        for _ in range(5000):
            odds = bits(reader.mask())[:size] * weights
            queued = queued or (end_tag[:] if rng.random() < 0.1 else [])
            if not (queued and odds[token := queued.pop(0)]):
                token, queued = rng.choice(size, p=odds / odds.sum()), []
            if reader.advance(int(token)):
                break
        text, (call,) = reader.read()
        jsonschema.validate(json.loads(call.arguments), {"type": "object"} | schema)
        assert text == ""


@pytest.mark.parametrize(
    "text", ["Paris.", ' {"a": 1}\n', "{", '```json\n{"age": 3}\n```', "1 < 2\n\n{ x }", ""]
)
def test_an_answer_stays_text_and_cannot_stand_for_a_demanded_call(model, text):
    assert read(model.grammar(), text) == (text, [])
    assert read(model.grammar(is_required=True), text) is None


def test_words_may_lead_up_to_several_calls(model):
    first, second = written(model.form, "trip", OSLO), written(model.form, "trip.undo", {})
    script, calls = f"One moment.\n\n{first}\n{second}", [("trip", OSLO), ("trip.undo", {})]
    if model.form == "llama":  # whose call is all of a reply
        assert read(model.grammar(), script) == (script, [])
        script = '<|python_tag|>{"type": "function", ' + first[1:]
        assert read(model.grammar(), script) == ("", calls[:1])
        assert read(model.grammar(), first + second) is None
        return
    assert read(model.grammar(), script) == ("One moment.", calls)
    assert read(model.grammar(is_parallel=False), script) is None
    assert read(model.grammar(), f"{first}\nX") == ("", calls[:1])
    own = {"plain": f"```json\n{first}\n```", "gemma": f"{first}<|tool_response>"}
    assert read(model.grammar(), own.get(model.form, f"{first}\n")) == ("", calls[:1])


def test_a_model_may_open_our_format_with_the_token_that_it_knows(tmp_path):
    ours, stock = tokenizers_of(tmp_path, TEMPLATES["plain"])
    grammar = ToolGrammar(Constraints(ours, len(stock)), ours, ToolUse(TOOLS, TOOLS))
    script = f"Well.<tool_call>{written('plain', 'trip', OSLO)}"
    assert read(grammar, script) == ("Well.", [("trip", OSLO)])


def test_only_in_our_own_format_a_repeated_call_ends_the_reply(model):
    if model.form != "llama":
        twice = "\n".join([written(model.form, "trip", OSLO)] * 2)
        assert len(read(model.grammar(), twice)[1]) == (1 if model.form == "plain" else 2)


def test_a_call_that_is_cut_off_is_left_out(model):
    script = written(model.form, "trip", OSLO).partition("lo")[0]
    assert read(model.grammar(), script) is None
    assert read(model.grammar(), script, is_cut_off=True) == ("", [])


def test_with_a_schema_the_reply_is_a_call_or_fits_it(model):
    grammar = model.grammar(schema=of(["name", "tool"], name=STRING, tool=INTEGER))
    answer = '{"name": "trip", "tool": 1}'
    assert read(grammar, answer) == (answer, [])
    assert read(grammar, written(model.form, "trip", OSLO)) == ("", [("trip", OSLO)])
    assert read(grammar, "Paris.") is None


@pytest.mark.parametrize(
    "hard", [{"pattern": "^(?!a)"}, {"not": {"const": "a"}}, {"uniqueItems": True, "minItems": 2}]
)
def test_what_cannot_be_enforced_is_refused_if_strict_and_else_a_warning(model, hard):
    tool = Tool("f", "", of(["a"], a={"type": ["string", "array"]} | hard))
    with pytest.raises(InputError, match="the tool f"):
        model.grammar([tool._replace(is_strict=True)])
    grammar = model.grammar([tool])
    assert "the tool f is held only" in grammar.warnings[0]
    assert read(grammar, written(model.form, "f", {"a": "b"})) == ("", [("f", {"a": "b"})])
    assert read(grammar, written(model.form, "f", {})) is None


@pytest.mark.parametrize("wrong", [{"type": "text"}, {"$ref": "#/$defs/Gone"}, 7])
def test_a_broken_schema_is_refused_by_its_tools_name(model, wrong):
    with pytest.raises(InputError, match="the tool f"):
        model.grammar([Tool("f", "", of(["a"], a=wrong))])


def test_references_that_multiply_do_not_multiply_the_work(model):
    twice = {f"d{i}": {"anyOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(40)}
    schema = of(["a"], a={"$ref": "#/$defs/d0"}) | {"$defs": twice | {"d40": INTEGER}}
    grammar = model.grammar([Tool("f", "", schema)])
    assert read(grammar, written(model.form, "f", {"a": 1})) == ("", [("f", {"a": 1})])


def test_an_inlined_schema_shows_what_references_and_unions_hide():
    shown = inlined(TRIP)["properties"]
    assert shown["note"] == {"type": "string", "nullable": True, "default": None}
    assert shown["pace"] == {"type": "string", "nullable": True, "enum": ["slow", "slower", "7"]}
    assert shown["route"] == of(
        ["name"], name=STRING, next={"$ref": "#/$defs/Stop", "nullable": True}
    )
    pairs = {f"d{i}": of(**{k: {"$ref": f"#/$defs/d{i + 1}"} for k in "ab"}) for i in range(40)}
    assert len(json.dumps(inlined({"$ref": "#/$defs/d0", "$defs": pairs}))) < 20_000


def history(text, tool):
    calls = [ToolCall(f"c{i}", tool.name, json.dumps({text: text})) for i in range(2)]
    results = [Message("tool", [text + call.id], tool_call_id=call.id) for call in calls]
    return Prompt(
        [Message("user", [text]), Message("assistant", [""], calls, None, text), *results]
    )


def test_the_prompt_equals_that_of_transformers(model):
    prompt = with_tools(history("why", TOOLS[0]), TOOLS[:1], model.tokenizer)
    tokens = model.tokenizer.encode(prompt).tokens
    if model.form == "plain":
        shown = (
            "Plans one.",
            "Where to.",
            written("plain", "trip", {"why": "why"}),
            "whyc0",
            "whyc1",
        )
        assert all(text in model.stock.decode(tokens) for text in shown)
        return
    call = {"function": {"name": "trip", "arguments": {"why": "why"}}}
    calling = {"role": "assistant", "content": "", "reasoning_content": "why"}
    first, second = ({"role": "tool", "content": f"whyc{i}"} for i in range(2))
    turns = [calling | {"tool_calls": [call, call]}, first, second]
    if model.form == "llama":
        turns = [calling | {"tool_calls": [call]}, first, calling | {"tool_calls": [call]}, second]
    schema = inlined(TRIP) if model.form == "gemma" else TRIP
    tools = [{"function": {"name": "trip", "description": "Plans one.", "parameters": schema}}]
    chat = [{"role": "user", "content": "why"}, *turns]
    assert tokens == model.stock.apply_chat_template(chat, tools=tools)["input_ids"]


def test_no_text_of_a_tool_a_call_or_a_result_becomes_a_control_token(model):
    added = model.stock.added_tokens_decoder

    def controls(text, escaped=False):
        tool = Tool("f", text, of([text], **{text: {"enum": [text]}}))
        prompt = history(text, tool)
        if escaped:
            calls = prompt.messages[1].tool_calls
            calls[0] = calls[0]._replace(arguments=calls[0].arguments.replace("<", "\\u003c"))
        tokens = model.tokenizer.encode(with_tools(prompt, [tool], model.tokenizer)).tokens
        return [token for token in tokens if token in added]

    spelled = "".join(map(str, added.values()))
    assert controls(spelled) == controls(spelled, True) == controls("<|turn") == controls("a")
