"""The public surface is `surface.txt`. Once released, a line of it must stay for good."""

import dataclasses
import inspect
import typing
from pathlib import Path

import pydantic
import typer

import magus
from magus.cli import app
from magus.profile import Profile, SearchOptions
from magus.server.app import make_app


def python_names():
    def signature(name, function):
        parameters = inspect.signature(function).parameters.values()
        bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        return f"python {name}{inspect.Signature(bare)}"

    for name in magus.__all__:
        if not inspect.isclass(value := getattr(magus, name)):
            yield signature(name, value)
            continue
        yield f"python {name} is {', '.join(base.__name__ for base in value.__bases__)}"
        for method, function in vars(value).items():
            is_public = not method.startswith("_") or (
                value is magus.Magus and method.endswith("__")
            )
            if inspect.isfunction(function) and is_public:
                yield signature(f"{name}.{method}", function)
    yield from (f"python option {name}" for name in SearchOptions.__annotations__)


def flags(command, words="magus"):
    for parameter in command.params:
        is_option = parameter.param_type_name == "option"
        yield from (f"{words} {opt if is_option else opt.upper()}" for opt in parameter.opts)
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from flags(subcommand, f"{words} {name}")


def routes():
    api = make_app(None, None, is_local=True).openapi()

    def names(schema):
        if "$ref" in schema:
            schema = api["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        return list(schema.get("properties", []))

    for path, methods in api["paths"].items():
        for method, route in methods.items():
            yield (line := f"{method.upper()} {path}")
            yield from (f"{line} {parameter['name']}" for parameter in route.get("parameters", []))
            for body in route.get("requestBody", {}).get("content", {}).values():
                yield from (f"{line} {name}" for name in names(body["schema"]))


def fields(kind, path):
    if dataclasses.is_dataclass(kind):
        inner = typing.get_type_hints(kind)
    elif inspect.isclass(kind) and issubclass(kind, pydantic.BaseModel):
        inner = {name: field.annotation for name, field in kind.model_fields.items()}
    elif typing.get_origin(kind) in (list, dict):
        return fields(typing.get_args(kind)[-1], path)
    else:
        return [path]
    return [line for name, part in inner.items() for line in fields(part, f"{path}.{name}")]


def surface():
    return {
        *python_names(),
        *flags(typer.main.get_command(app.app)),
        *routes(),
        *fields(magus.Result, "result"),
        *fields(magus.Hit, "hit"),
        *fields(magus.IndexedFile, "indexed"),
        *fields(magus.Chapter, "chapter"),
        *fields(Profile, "profile"),
    } - {"profile.bundle", "profile.automatic", "python Cue.untracked(self)"}


def test_the_surface_is_as_pinned():
    pinned, found = set(Path(__file__).with_name("surface.txt").read_text().splitlines()), surface()
    assert sorted(pinned - found) == [], "programs that use these would break"
    assert sorted(found - pinned) == [], "add these to surface.txt, if they are to stay for good"
