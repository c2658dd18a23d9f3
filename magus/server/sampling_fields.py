"""The sampling fields that chat and text completions share, with OpenAI's and vLLM's ranges."""

import re
import secrets
from typing import Annotated

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, Field

from magus.profile import SearchSettings
from magus.server.errors import refused
from magus_runtime.core.sampling import SamplingParams

MAX_CHOICES = 128  # of one request, as at OpenAI
_MAX_BIASES = 1024
# Fields of vLLM, SGLang and llama.cpp that are not built, with the values that change nothing.
NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("top_a", "mirostat"), (0,)),
    **dict.fromkeys(("length_penalty", "typical_p", "tfs_z", "best_of"), (1,)),
    **dict.fromkeys(("stop_token_ids", "bad_words"), ([],)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), (True,)),
}
_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")
_OF_THE_BARE_MODEL = ("n", "top_k", "min_p", "min_tokens", "logit_bias", *_PENALTIES, "ignore_eos")


def _token_id(key: str) -> str:
    if not re.fullmatch("[0-9]{1,9}", key):
        raise ValueError("a key is a token's id in the model's tokenizer, not its text")
    return key


_TokenId = Annotated[str, AfterValidator(_token_id)]


def _as_list(stop: object) -> object:
    return [stop] if isinstance(stop, str) else stop


class SamplingFields(BaseModel):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: int = Field(0, ge=-1)  # -1 and 0 both keep all
    min_p: float = Field(0, ge=0, le=1)
    min_tokens: int = Field(0, ge=0)
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=_MAX_BIASES
    )
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float = Field(  # beyond its range, logits could overflow
        1, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    stop: Annotated[
        list[Annotated[str, Field(max_length=256)]],
        Field(max_length=16),
        BeforeValidator(_as_list, json_schema_input_type=str | list[str]),
    ] = []
    ignore_eos: bool = False

    @property
    def stops(self) -> list[str]:
        return [stop for stop in self.stop if stop]

    def require_searchable(self) -> None:
        """Refuses what only the bare model can do."""
        for name in _OF_THE_BARE_MODEL:
            value, default = getattr(self, name), SamplingFields.model_fields[name].default
            if value != default and (name, value) != ("top_k", -1):
                raise refused(name, "a search makes many calls to the model; use magus-base")

    def sampling(
        self, settings: SearchSettings, seed: int | None, max_tokens: int
    ) -> SamplingParams:
        """`settings` have the defaults, and `max_tokens` is the reply's limit."""
        if self.min_tokens > max_tokens:
            raise refused("min_tokens", f"it is more than the reply may have ({max_tokens})")
        usual = settings.temperature or float(self.n > 1)  # greedy choices would all be the same
        return SamplingParams(
            temperature=usual if self.temperature is None else self.temperature,
            top_p=settings.top_p if self.top_p is None else self.top_p,
            seed=secrets.randbits(63) if seed is None else seed % 2**64,
            top_k=max(0, self.top_k),
            min_p=self.min_p,
            min_tokens=self.min_tokens,
            logit_bias=tuple({int(token): x for token, x in self.logit_bias.items()}.items()),
            **{name: getattr(self, name) for name in _PENALTIES},
        )
