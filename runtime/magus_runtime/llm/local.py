"""The local model, and the operations that agents have on it: `generate` and `choose`."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from magus_engines.errors import InputError
from magus_engines.layers.weight_loader import Weights
from magus_engines.models.registry import Checkpoint, families_with
from magus_engines.placement import Placement
from magus_engines.runners.loader import EngineLoader, EngineOptions
from magus_engines.storage.cache import EngineCache, digest_of
from magus_engines.weights.checkpoint import CheckpointFiles
from magus_runtime.concurrency import in_thread
from magus_runtime.core.call import Call, EncodedPrompt, R, RequestUsage
from magus_runtime.core.executor import Executor, Outcome
from magus_runtime.core.model_size import block_parameters
from magus_runtime.core.priority import PriorityGate
from magus_runtime.core.recurrent_scheduler import RecurrentScheduler
from magus_runtime.core.sampling import GREEDY, SamplingParams
from magus_runtime.core.scheduler import Scheduler
from magus_runtime.core.step_loop import StepLoop
from magus_runtime.llm.calls import (
    Choice,
    ChooseCall,
    GenerateCall,
    Generation,
    MinTokens,
    ScoreCall,
    TokenCallback,
)
from magus_runtime.llm.client import (
    MediaFilter,
    ModelClient,
    PromptTooLongError,
    TextCallback,
    VocabularyError,
)
from magus_runtime.llm.constraints import Constraint, Constraints
from magus_runtime.llm.forks import encode_with_forks
from magus_runtime.llm.messages import LONG_CHARS, ChatTokenizer, Prompt
from magus_runtime.llm.raw_text import encode_raw
from magus_runtime.llm.remote_media import DETAIL_SIDE_PX, SIDE_PX, unencoded, with_urls
from magus_runtime.llm.thoughts import FRAME_TOKENS, Thought, ThoughtCallback
from magus_runtime.media import Picture
from magus_runtime.multimodal.encoder import MediaEncoder, Tower
from magus_runtime.multimodal.pieces import Media
from magus_runtime.multimodal.processors.base import Processor, Source
from magus_runtime.multimodal.processors.registry import load_processor

if TYPE_CHECKING:
    from magus_runtime.llm.remote import RemoteModel

# On a CPU a piece takes as long as dozens of decode steps, and batching pieces gains nothing.
_STEP_PIECES = {"cpu": 1, "cuda": 16}
# Up to so many rows, a step takes little more than the time to read the weights.
_SPECULATIVE_ROWS = {"cpu": 8, "cuda": 32}


@dataclass(frozen=True)
class ModelOptions(EngineOptions):
    """The profile's keys of the same names."""

    image_tokens: int
    media_tokens: int
    kv_pool_tokens: int
    step_tokens: int
    encoder_cache_mib: int
    prefix_cache: bool
    thinking_tokens: int = 0
    batching: bool = True
    overlap_scheduling: bool = True
    speculative_decoding: bool = True
    batched_sampling: bool = True
    stream_priority: bool = True


class LocalModel:
    """Loads the engines, building them if need be, and runs them until `close`."""

    picture_tokens = 0  # that a picture takes whatever its budget, if the model has such a size

    def __init__(
        self,
        checkpoint: Checkpoint,
        placement: Placement,
        options: ModelOptions,
        cache: EngineCache,
        priority: PriorityGate | None = None,
        remotes: "Mapping[str, RemoteModel] | None" = None,
    ) -> None:
        self.config, self.remotes = checkpoint.config, remotes or {}
        self.modalities: Collection[str] = self.config.modalities
        self.context_tokens = self.config.decoder.context_tokens
        self.picture_tokens = self.config.picture_tokens or 0
        tokenizer = ChatTokenizer(checkpoint)
        self._describe(checkpoint, options, cache, tokenizer, self.config.decoder.vocab_size)
        self.backends = {"decoder": str(placement)}
        self._processor = load_processor(
            checkpoint, self.tokenizer.encode_markup, options.image_tokens
        )
        encoder = None
        weights = Weights(checkpoint, placement)
        stream, device_type = None, placement.device.type
        if is_on_gpu := device_type == "cuda":
            # Indexing and diffusion are on the default stream, whose priority is the lowest.
            stream = torch.cuda.Stream(
                placement.device, priority=-1 if options.stream_priority else 0
            )

        def on_stream() -> AbstractContextManager[object]:
            return nullcontext() if stream is None else torch.cuda.stream(stream)

        with ExitStack() as resources, on_stream():
            engines = EngineLoader(weights, options, cache, resources)
            self.warnings = engines.warnings  # for every result
            decoder = engines.decoder(options.kv_pool_tokens, options.step_tokens)
            if self._processor:
                towers = {
                    spec.name: Tower(engines.tower(spec), spec.max_batch)
                    for spec in weights.checkpoint.config.towers(weights, options.image_tokens)
                }
                encoder = MediaEncoder(
                    towers, self._processor, placement, options.encoder_cache_mib << 20
                )
                self.backends |= dict.fromkeys(towers, str(placement))
            make_scheduler: Callable[..., Scheduler] = Scheduler
            if decoder.states:
                make_scheduler = partial(RecurrentScheduler, num_states=options.recurrent_states)
            scheduler = make_scheduler(
                options.kv_pool_tokens,
                options.step_tokens,
                _STEP_PIECES[device_type],
                is_encoded=lambda span: encoder is not None and encoder.is_ready(span),
                batching=options.batching,
                speculative_rows=_SPECULATIVE_ROWS[device_type] * options.speculative_decoding,
            )
            executor = Executor(decoder, encoder, options.batched_sampling)
            overlaps = is_on_gpu and options.overlap_scheduling
            self.loop = StepLoop(
                scheduler, executor, priority or PriorityGate(), overlaps, on_stream
            )
            resources.callback(self.loop.close)
            self._resources = resources.pop_all()

    def _describe(
        self,
        checkpoint: CheckpointFiles,
        options: ModelOptions,
        cache: EngineCache,
        tokenizer: ChatTokenizer,
        vocab_size: int,
    ) -> None:
        """All that does not depend on what runs the model."""
        self.name, self.options, self.tokenizer = checkpoint.name, options, tokenizer
        self._checkpoint, self._cache = checkpoint, cache
        self.vocab_size = vocab_size
        self.constraints = Constraints(tokenizer, vocab_size)
        self.block_parameters = block_parameters(checkpoint.tensor_shapes())
        self.can_think = tokenizer.thought_tokens is not None

    def close(self) -> None:
        self._resources.close()

    async def run(self, call: Call[R], prompt: EncodedPrompt) -> R:
        return await self.loop.run(call)

    def session(self) -> "ModelSession":
        return ModelSession(self)

    @cached_property
    def digest(self) -> str:
        """Of all in the checkpoint that decides an answer."""
        return digest_of(self._checkpoint.digest(self._cache), self._checkpoint.prompting_digest())

    def count_tokens(self, text: str) -> int:
        return len(self.tokenizer.encode_text(text))

    def prepare(self, source: Source, num_media: int = 1) -> Media:
        """Scaled to fit an equal share of `media_tokens`, in a prompt with that many media."""
        if self.remotes and self._processor is None:
            return self._for_remotes(unencoded(source), source)
        max_tokens = max(1, self.options.media_tokens // num_media)
        media = self._processor_for(source.kind).prepare(source, max_tokens)
        return self._for_remotes(media, source)

    def prepare_tiles(self, picture: Picture, max_tokens: int) -> list[Media]:
        """In more detail than `image_tokens` allows, if `max_tokens` has room for that."""
        if self.remotes and self._processor is None:
            tiles = [(unencoded(picture, DETAIL_SIDE_PX), picture)]
        else:
            tiles = self._processor_for("image").prepare_tiles(picture, max_tokens)
        return [self._for_remotes(media, shown, DETAIL_SIDE_PX) for media, shown in tiles]

    def _processor_for(self, modality: str) -> Processor:
        if self._processor is None or modality not in self.modalities:
            raise InputError(
                f"model {self.name} takes no {modality}; "
                f"use one that does, such as a {families_with(modality)} model"
            )
        return self._processor

    def _for_remotes(self, media: Media, source: Source, side_px: int = SIDE_PX) -> Media:
        return with_urls(media, source, [each.endpoint for each in self.remotes.values()], side_px)

    @property
    def max_length(self) -> int:
        return min(self.context_tokens, self.options.kv_pool_tokens)

    def room_after(self, prompt: EncodedPrompt) -> int:
        """In tokens. A reply's last one needs no slot."""
        return self.max_length - len(prompt.tokens) + 1

    def is_slow_to_encode(self, prompt: Prompt) -> bool:
        return prompt.num_chars > LONG_CHARS

    def encode(self, prompt: Prompt) -> EncodedPrompt:
        for media in prompt.media:  # some may have been prepared only for a remote model
            self._processor_for(media.kind)
        self._require_few_chars(prompt.num_chars)
        return self._fitting(self._tokenize(prompt))

    def encode_raw(self, prompt: str | Sequence[int]) -> EncodedPrompt:
        """Text or token ids, with no chat template."""
        if isinstance(prompt, str):
            self._require_few_chars(len(prompt))
            prompt = encode_raw(self.tokenizer, prompt)
        if not prompt:
            raise InputError("the prompt is empty; give some text to continue")
        self.require_known(prompt, "the prompt")
        return self._fitting(EncodedPrompt(prompt))

    def require_known(self, tokens: Iterable[int], owner: str) -> None:
        for token in (token for token in tokens if not 0 <= token < self.vocab_size):
            raise InputError(
                f"{owner} has the token {token}, but the model's ids end at {self.vocab_size - 1}"
            )

    def _tokenize(self, prompt: Prompt) -> EncodedPrompt:
        if self.config.decoder.delta_nets and self.options.prefix_cache:
            return encode_with_forks(prompt, self.tokenizer)
        return self.tokenizer.encode(prompt)

    def _require_few_chars(self, num_chars: int) -> None:
        """Tokenizing megabytes would stall every other request, only to refuse this one."""
        if num_chars > self.max_length * self.tokenizer.max_token_chars:
            raise self._too_long(f"{num_chars:,} characters")

    def _fitting(self, encoded: EncodedPrompt) -> EncodedPrompt:
        if len(encoded.tokens) > self.max_length:
            raise self._too_long(f"{len(encoded.tokens):,} tokens")
        return encoded

    def _too_long(self, size: str) -> PromptTooLongError:
        is_window = self.max_length == self.context_tokens
        limit = "the model's context window" if is_window else "the KV pool"
        remedy = "" if is_window else "raise runtime.kv_pool_tokens, "
        return PromptTooLongError(
            f"the prompt has {size}, but {limit} holds {self.max_length:,} tokens; "
            f"{remedy}shorten the text or give fewer images"
        )


class ReplyStart(NamedTuple):
    """A prompt and the limits of a reply. Replies from one start share its prefill."""

    prompt: EncodedPrompt
    max_tokens: int
    budget_tokens: int | None = None  # of a thought, if one may come
    spare_tokens: int = 0  # room for that, beside `max_tokens`


class ModelSession:
    """One user's view of the model. Its calls share one turn at each step, and one usage."""

    def __init__(self, model: LocalModel, ignore_eos: bool = False) -> None:
        self.model = model
        self.usage = RequestUsage()
        self.backends = dict(model.backends)
        self.num_sent_tokens = 0  # in prompts, also of the calls that have not ended
        self.num_thought_tokens = 0  # among the generated ones, of the calls that have ended
        self._thinking_tokens = model.options.thinking_tokens
        self._ignore_eos = ignore_eos  # in all of its calls
        self.text_roles: Collection[str] = ()  # can do without media that their model cannot take
        self.unscored_roles: Collection[str] = ()  # read no probabilities of generated text

    def set_thinking(self, budget_tokens: int | None) -> list[str]:
        """For each of its calls, or with None as the profile says. Gives any warnings."""
        if budget_tokens is not None:
            self._thinking_tokens = budget_tokens
        is_idle = self._thinking_tokens and not self.model.can_think
        return ["thinking was asked for, but no local model has a thinking mode"] if is_idle else []

    def client(self, role: str) -> ModelClient:
        """This, unless the profile gives the role to a remote model."""
        client: ModelClient = self
        modalities = self.model.modalities
        if remote := self.model.remotes.get(role):
            self.backends[role] = f"remote {remote.endpoint.model}"
            client = remote.client(self.usage, role not in self.unscored_roles)
            modalities = remote.endpoint.modalities
        if self.model.remotes and role in self.text_roles:
            return MediaFilter(client, modalities)
        return client

    async def generate(
        self,
        prompt: Prompt,
        max_tokens: int,
        schema: Mapping[str, Any] | None = None,
        *,
        sampling: SamplingParams = GREEDY,
        ignore_eos: bool = False,
        until: str = "",
        watch: TextCallback | None = None,
        on_token: TokenCallback | None = None,
        on_thought: ThoughtCallback | None = None,
    ) -> Generation:
        """Up to `max_tokens`, or as many as fit. With a schema, a complete text is valid JSON.

        A thought comes before all that, unless the reply is begun or has a fixed length.
        """
        model, ignore_eos = self.model, ignore_eos or self._ignore_eos
        start = await self.start(prompt, max_tokens, schema is not None, ignore_eos)
        constraint: Constraint
        if schema is not None:
            constraint = await in_thread(model.constraints.json, schema)
        elif until:
            constraint = model.constraints.until(until)
        elif ignore_eos:
            constraint = model.constraints.endless()
        else:
            constraint = Constraint()
        if watch:
            decode = model.tokenizer.decoder()
            on_token = TokenCallback(
                lambda tokens, _: watch(decode(tokens[0])) and not self._ignore_eos
            )
        reply = await self.write(start, constraint, sampling, on_token, on_thought)
        return replace(reply, token_texts=list(map(model.tokenizer.decoder(), reply.tokens)))

    async def start(
        self, prompt: Prompt, max_tokens: int, has_schema: bool = False, ignore_eos: bool = False
    ) -> ReplyStart:
        """The first half of `generate`."""
        if max_tokens < 1:
            raise InputError("max_tokens must be at least 1")
        may_think = self.model.can_think and not (prompt.reply_start or ignore_eos)
        thinks = may_think and self._thinking_tokens > 0
        encoded = await self._encode(replace(prompt, thinks=True) if thinks else prompt)
        room_tokens = self.model.room_after(encoded)
        max_tokens = min(max_tokens, room_tokens)
        if not (thinks or (may_think and not has_schema)):  # some models think unasked
            return ReplyStart(encoded, max_tokens)
        # Where there is no room for both, the answer keeps half.
        share_tokens = max(room_tokens - max_tokens, room_tokens // 2) - FRAME_TOKENS
        spare_tokens = min(self._thinking_tokens + FRAME_TOKENS, room_tokens - max_tokens)
        budget_tokens = min(self._thinking_tokens, share_tokens)
        return ReplyStart(encoded, max_tokens, budget_tokens, spare_tokens)

    async def write(
        self,
        start: ReplyStart,
        constraint: Constraint,
        sampling: SamplingParams = GREEDY,
        on_token: TokenCallback | None = None,
        on_thought: ThoughtCallback | None = None,
        counts_prompt: bool = True,
    ) -> Generation:
        """The second half, once for each reply."""
        model, (prompt, max_tokens, budget_tokens, spare_tokens) = self.model, start
        model.require_known(dict(sampling.logit_bias), "logit_bias")
        thought, endless = None, model.constraints.endless
        if budget_tokens is not None:
            thought = Thought(model.tokenizer, prompt.tokens, budget_tokens, endless(), on_thought)
        # Past its end a reply goes in circles, and drafts would flatter the benchmark.
        takes_drafts = not constraint.is_endless
        if sampling.min_tokens:
            constraint = MinTokens(constraint, endless(), sampling.min_tokens)
        answer = max_tokens, constraint, sampling, on_token
        call = GenerateCall(self.usage, prompt, model.tokenizer, *answer, thought, spare_tokens)
        call.counts_prompt, call.takes_drafts = counts_prompt, takes_drafts
        reply = await self._run(call, prompt)
        self.num_thought_tokens += thought.num_tokens if thought else 0
        return reply

    async def score(self, tokens: Sequence[int], num_alternatives: int = 0) -> list[Outcome]:
        """See `ScoreCall`."""
        if len(tokens) < 2:
            return []
        call = ScoreCall(self.usage, tokens, num_alternatives)
        call.counts_prompt = False
        return await self._run(call, EncodedPrompt(tokens[:1]))

    async def choose(self, prompt: Prompt, options: Sequence[str]) -> Choice:
        """How likely each option is to come next. An option is a letter or a word."""
        spellings = [self._spellings(option) for option in options]
        tokens = [token for option in spellings for token in option]
        if not spellings or not all(spellings) or len(set(tokens)) < len(tokens):
            raise VocabularyError(
                f"model {self.model.name} has no token of its own for each of {options}"
            )
        encoded = await self._encode(prompt)
        return await self._run(ChooseCall(self.usage, encoded, spellings), encoded)

    async def _encode(self, prompt: Prompt) -> EncodedPrompt:
        """Short ones at once, so that siblings reach the same step."""
        encode, is_slow = self.model.encode, self.model.is_slow_to_encode(prompt)
        return await in_thread(encode, prompt) if is_slow else encode(prompt)

    def _spellings(self, option: str) -> list[int]:
        # A letter keeps its case: "a" is more often the article than the first option.
        cases = {option, option.lower(), option.capitalize(), option.upper()}
        texts = [
            space + case for case in (cases if len(option) > 1 else [option]) for space in ("", " ")
        ]
        tokenizer = self.model.tokenizer
        encodings = list(map(tokenizer.encode_text, texts))
        if (whole := {tokens[0] for tokens in encodings if len(tokens) == 1}) or " " in option:
            return sorted(whole)
        # A small vocabulary may lack the word, and then its start stands for it.
        printed = ([t for t in tokens if tokenizer.decode([t]).strip()] for tokens in encodings)
        return sorted({tokens[0] for tokens in printed if tokens})

    async def _run(self, call: Call[R], prompt: EncodedPrompt) -> R:
        if not self.model.options.prefix_cache:
            call.isolate()
        self.num_sent_tokens += call.prompt_length * call.counts_prompt
        return await self.model.run(call, prompt)
