"""Whisper's runners and greedy decoding, against Transformers on a tiny random model."""

import pytest
import torch
from transformers import GenerationConfig, WhisperConfig, WhisperForConditionalGeneration

from magus_engines.runners.whisper import NativeWhisper, TorchWhisper
from magus_kernels.native import instruction_sets
from magus_runtime.auxiliary.speech.decoding import STATES_PER_S, GreedyDecoder

END, START, ENGLISH, GERMAN, TRANSCRIBE, BEFORE, NO_SPEECH, NO_TIMES, FIRST_TIME = range(40, 49)
BINS, STATES = 8, 150
LENGTH_S = STATES / STATES_PER_S


@pytest.fixture(autouse=True)
def _inference():
    with torch.inference_mode():
        yield


def random_whisper(seed, std):
    torch.manual_seed(seed)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 96}
    tokens = {"decoder_start_token_id": START, "eos_token_id": END, "pad_token_id": END}
    config = WhisperConfig(
        **{f"{part}_{key}": n for part in ("encoder", "decoder") for key, n in sizes.items()},
        **tokens,
        vocab_size=FIRST_TIME + STATES + 1,
        d_model=64,
        num_mel_bins=BINS,
        max_source_positions=STATES,
        max_target_positions=24,
        tie_word_embeddings=False,
        bos_token_id=END,
    )
    model = WhisperForConditionalGeneration(config).eval()
    for parameter in model.parameters():  # norms and biases too
        parameter += std * torch.randn_like(parameter)
    model.generation_config = GenerationConfig(
        **tokens,
        max_length=24,
        suppress_tokens=[3, *range(START, NO_TIMES)],
        no_timestamps_token_id=NO_TIMES,
        max_initial_timestamp_index=20,
        lang_to_id={"<|en|>": ENGLISH, "<|de|>": GERMAN},
        task_to_id={"transcribe": TRANSCRIBE},
        is_multilingual=True,
    )
    return model, torch.randn(BINS, 2 * STATES)


def generated(model, features, language, prompt):
    """Transformers keeps the start of an open segment with the one before it."""
    (segments,) = model.generate(
        features[None],
        attention_mask=torch.ones(1, 2 * STATES),
        **({"language": language, "task": "transcribe"} if language else {}),
        prompt_ids=torch.tensor(prompt) if prompt else None,
        return_timestamps=True,
        return_segments=True,
        temperature=0.0,
        no_speech_threshold=0.6,
        logprob_threshold=-1.0,
    )["segments"]
    for segment in segments:
        tokens, steps = segment["tokens"], segment["result"]["scores"]
        tokens = tokens[:-1] if tokens[-2:].min() >= FIRST_TIME else tokens
        first = segment["idxs"][0] - len(segment["result"]["sequences"]) + len(steps)
        loss = torch.nn.functional.cross_entropy(torch.stack(steps[first:][: len(tokens)]), tokens)
        is_closed = tokens[1:].max() >= FIRST_TIME
        end_s = float(segment["end"]) if is_closed else LENGTH_S
        yield (
            pytest.approx(float(segment["start"])),
            pytest.approx(end_s),
            tokens.tolist(),
            -loss.item(),
        )


@pytest.mark.parametrize("seed", range(6))
def test_segments_equal_those_of_generate(seed):
    model, features = random_whisper(seed, 0.3)
    model.proj_out.weight[FIRST_TIME:] *= 0.7  # or there would hardly be words
    language, prompt = "de" if seed % 3 else None, [BEFORE, 7, 8] * (seed % 2)
    if not language:
        model.generation_config.is_multilingual = False
        del model.generation_config.lang_to_id, model.generation_config.task_to_id
    found = list(GreedyDecoder(TorchWhisper(model)).segments(features, LENGTH_S, language, prompt))
    wanted = list(generated(model, features, language, prompt))
    assert [segment[:3] for segment in found] == [segment[:3] for segment in wanted] != []
    assert [each.avg_logprob for each in found] == pytest.approx([w[3] for w in wanted], abs=1e-3)


def test_unsure_words_are_dropped_where_no_one_seems_to_speak():
    model, features = random_whisper(0, 0.05)
    decoder, bias = GreedyDecoder(TorchWhisper(model)), torch.zeros(model.config.vocab_size)
    model.proj_out.bias = torch.nn.Parameter(bias)
    assert list(decoder.segments(features, LENGTH_S, "en"))
    bias[NO_SPEECH] = 20
    assert list(decoder.segments(features, LENGTH_S, "en")) == []


@pytest.mark.skipif(not instruction_sets(), reason="no native kernels")
@pytest.mark.parametrize("states", [slice(None), slice(40, 45)])
def test_native_logits_are_close_to_transformers(states):
    model, features = random_whisper(0, 0.1)
    tokens = torch.randint(model.config.vocab_size, (24,))
    heard = model.get_encoder()(features[None]).last_hidden_state[:, states]
    wanted = model(encoder_outputs=(heard,), decoder_input_ids=tokens[None]).logits[0]
    runner = NativeWhisper(model)
    encoded = runner.encode(features)
    runner.decoder(encoded)([1, 2, 3])  # leaves its keys behind
    extend, lengths = runner.decoder(encoded, states), torch.tensor([6, 1, 1, 3, 12, 1])
    found = torch.stack([extend(part.tolist()) for part in tokens.split(lengths.tolist())])
    wanted = wanted[lengths.cumsum(0) - 1]
    assert ((found - wanted).norm(dim=1) < 0.04 * wanted.norm(dim=1)).all()
    elsewhere = runner.decoder(encoded, slice(90, 91))(tokens[:6].tolist())
    assert (elsewhere - wanted[0]).norm() > 0.04 * wanted[0].norm()
