"""A question among the turns before it, and the answer that remembers them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, cast

from pydantic import BaseModel, PydanticUserError, ValidationError
from typing_extensions import TypeVar

from magus.api import notebook
from magus.api.attachments import Attachment, File, Staged, attachment_of, listed
from magus.pipeline.question import checked_text
from magus.pipeline.request import AskRequest
from magus.result import Artifact, Result
from magus.validation import unknown
from magus_engines.errors import InputError, MagusError, first_line
from magus_runtime.llm.messages import Message

Parsed = TypeVar("Parsed", bound=BaseModel | None, default=None, covariant=True)
Turn = Message[str | Attachment]

_ROLES, _KEYS = ["system", "user", "assistant"], ["role", "content", "media"]
_MAX_SHOWN = 8  # of the files that were made in earlier turns, the latest


class Answer(Result, Generic[Parsed]):
    """What it adds to a `Result` is no field, and so no part of its JSON."""

    parsed: Parsed = cast(Any, None)  # the text, as the schema's model
    _earlier: Sequence[Turn] = ()
    _own: Sequence[Turn] = ()
    _names: Mapping[Attachment, str] = {}

    def _repr_html_(self) -> str:
        return notebook.as_html(self, attachments_in(self._own[:1]), self._names)


class ParseError(MagusError):
    """A typed answer was cut off, or a validator of its model refused it."""

    result: Result


History = Answer[Any] | Iterable[Answer[Any] | Mapping[str, Any]]


@dataclass(frozen=True)
class Made(File):
    """By a generator in an earlier turn. The user may have moved it since."""


def attachments_in(turns: Iterable[Turn]) -> list[Attachment]:
    return [part for turn in turns for part in turn.parts if not isinstance(part, str)]


def turns_of(history: History | None, system: str | None) -> list[Turn]:
    """An answer alone stands for its whole conversation, and in a list for its own turn."""
    turns: list[Turn] = []
    if isinstance(history, Answer):
        turns += [*history._earlier, *history._own]
    elif isinstance(history, str | Mapping) or not isinstance(history, Iterable | None):
        raise InputError("history must be an earlier answer, or a list of answers and messages")
    else:
        for index, item in enumerate(history or ()):
            turns += item._own if isinstance(item, Answer) else [_turn(item, f"history[{index}]")]
    if system is not None:
        own: list[Turn] = [Message("system", [checked_text(system, "system")])] if system else []
        turns = own + [turn for turn in turns if turn.role != "system"]
    return without_lost(turns)


def without_lost(turns: Sequence[Turn]) -> list[Turn]:
    """Of a generated file that has gone, or that many have followed, only its prompt stays."""
    made = [each for each in attachments_in(turns) if isinstance(each, Made)]
    gone = {*made[:-_MAX_SHOWN], *(each for each in made if not each.absolute.exists())}
    return [turn.with_parts([part for part in turn.parts if part not in gone]) for turn in turns]


def _turn(message: object, name: str) -> Turn:
    if not isinstance(message, Mapping):
        raise InputError(f"{name} is no answer and no message; give a dict of role and content")
    for key in (key for key, value in message.items() if key not in _KEYS and value):
        raise InputError(f"{name}: {unknown('key', str(key), _KEYS)}")
    role: Any = message.get("role")
    if role not in _ROLES:
        raise InputError(f"{name}: {unknown('role', str(role), _ROLES)}")
    content, media = message.get("content", ""), listed(message.get("media"))
    if not isinstance(content, str):
        raise InputError(f"the content of {name} is not text; give its files under the key media")
    if media and role != "user":
        raise InputError(f"{name} is the {role}'s, and only the user's messages can hold media")
    if content.strip():
        checked_text(content, f"the content of {name}")
    return Message(role, [*map(attachment_of, media), content])


def json_schema_of(schema: object, request: AskRequest) -> dict[str, Any]:
    if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
        raise InputError("schema must be a subclass of pydantic.BaseModel; for a list, RootModel")
    if request.choices or request.settings.plan_only:
        raise InputError("schema cannot go with choices or plan_only; leave out one of them")
    try:
        return schema.model_json_schema()
    except PydanticUserError as error:
        raise InputError(f"{schema.__name__} has no JSON schema: {first_line(error)}") from error


@dataclass(frozen=True)
class Exchange:
    bare: AskRequest  # without its media and history
    media: Sequence[Attachment]
    earlier: Sequence[Turn]
    schema: Any = None

    @property
    def attachments(self) -> list[Attachment]:
        return [*attachments_in(self.earlier), *self.media]

    def request(self, staged: Staged) -> AskRequest:
        history = [
            turn.with_parts([p if isinstance(p, str) else Path(staged[p]) for p in turn.parts])
            for turn in self.earlier
        ]
        return replace(self.bare, media=[staged[each] for each in self.media], history=history)

    def turns(self, reply: str, artifacts: Sequence[Artifact] = ()) -> list[Turn]:
        """What was made is shown after the reply, so that "now make it blue" has its "it"."""
        question = self.bare.text
        if choices := self.bare.choices:
            question += f"\nChoices: {'; '.join(choices)}"
        turns: list[Turn] = [
            Message("user", [*self.media, question]),
            Message("assistant", [reply]),
        ]
        return turns + [Message("user", [Made(a.path, Path(a.path)), a.prompt]) for a in artifacts]

    def answer(self, result: Result, staged: Staged) -> Answer[Any]:
        unstaged = staged.unstaged
        evidence = [replace(each, file=unstaged(each.file)) for each in result.evidence]
        result = replace(result, evidence=evidence, warnings=[*map(unstaged, result.warnings)])
        answer: Answer[Any] = Answer(**vars(result))
        answer._earlier, answer._own = self.earlier, self.turns(result.text, result.artifacts)
        answer._names = staged.names
        try:
            answer.parsed = self.schema and self.schema.model_validate_json(result.text)
        except ValidationError as cause:
            fault = cause.errors()[0]
            why = f"{'.'.join(map(str, fault['loc'])) or 'it'}: {fault['msg']}"
            if fault["type"] == "json_invalid":
                why = f"it was cut off; raise max_tokens from {self.bare.settings.answer_tokens}"
            error = ParseError(f"the answer is no valid {self.schema.__name__} ({why})")
            error.result = answer
            raise error from cause
        return answer
