"""Checking what users typed, with one-line errors."""

from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from magus_engines.errors import InputError

M = TypeVar("M", bound=BaseModel)


def read_text(path: Path, what: str) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {what} {path}: {error.strerror}; check the path") from error
    except UnicodeError as error:
        raise InputError(f"{what} {path} is not UTF-8 text; save it as UTF-8") from error


def unknown(what: str, name: str, known: list[str]) -> str:
    close = get_close_matches(name, known, n=1)
    remedy = f"did you mean {close[0]!r}?" if close else f"use one of: {', '.join(known)}"
    return f"unknown {what} {name!r}; {remedy}"


def validate(model: type[M], data: Mapping[str, Any], source: str = "", strict: bool = False) -> M:
    """`source` opens the message, to say where the data came from."""
    try:
        return model.model_validate(data, strict=strict)
    except ValidationError as error:
        raise InputError(source + describe(error, model)) from None


def describe(error: ValidationError, model: Any = None) -> str:
    """Its first fault. `model` is needed if it forbids unknown keys."""
    fault = error.errors()[0]
    keys = [key for key in fault["loc"] if isinstance(key, str)]
    name = ".".join(keys)
    if fault["type"] == "extra_forbidden":
        for section in keys[:-1]:
            is_table = get_origin(model) is dict  # of sections
            model = get_args(model)[1] if is_table else model.model_fields[section].annotation
        return unknown("key", name, [".".join([*keys[:-1], key]) for key in model.model_fields])
    if fault["type"] == "missing":
        return f"{name} is missing; add it"
    if fault["type"] == "value_error":
        return str(fault["ctx"]["error"])
    return f"{name} cannot be {fault['input']!r:.60}: {fault['msg'].replace('Input', 'it', 1)}"
