"""Our preprocessing and tokens against the stock processor of the real checkpoint."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from magus import InputError
from magus_engines.models.registry import Checkpoint
from magus_engines.placement import Placement
from magus_runtime.llm.messages import ChatTokenizer, Message, Prompt, ToolCall
from magus_runtime.media import open_media
from magus_runtime.media.clips import Sound
from magus_runtime.multimodal.processors.registry import load_processor
from tests.helpers.tiny import PRETRAINED


@pytest.fixture(scope="module")
def checkpoint():
    folder = snapshot_download(PRETRAINED, allow_patterns=["*.json"], ignore_patterns=["*/*"])
    return Checkpoint.open(folder)


@pytest.fixture(scope="module")
def stock(checkpoint):
    return transformers.AutoProcessor.from_pretrained(checkpoint.folder)


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return ChatTokenizer(checkpoint)


@pytest.mark.parametrize("tiles_per_side", [1, 3])
@pytest.mark.parametrize("size", [(640, 427), (333, 500), (2500, 2500), (8, 2000), (5, 4)])
def test_pixels_and_tokens_match(checkpoint, stock, tokenizer, tmp_path, size, tiles_per_side):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8))
    image.save(tmp_path / "noise.bmp")
    processor = load_processor(checkpoint, tokenizer.encode_markup, 64 * (tiles_per_side**2 + 1))
    picture = processor.prepare(open_media(tmp_path / "noise.bmp"), 4096)
    ours = Prompt([Message("system", ["Be brief."]), Message("user", [picture, "\nWhat is it?"])])

    chat = [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "\nWhat is it?"}]},
    ]
    split = {"size": {"longest_edge": 512 * tiles_per_side}}
    want = stock(
        text=stock.apply_chat_template(chat, add_generation_prompt=True),
        images=[[image]],
        return_tensors="pt",
        **split if tiles_per_side > 1 else {"do_image_splitting": False},
    )
    assert tokenizer.encode(ours).tokens == want["input_ids"][0].tolist()
    tiles = [span.piece for span in picture.spans]
    (pixels,) = processor.tower_inputs(tiles, Placement.resolve("torch", "cpu", "fp32"))
    torch.testing.assert_close(pixels, want["pixel_values"][0])


@pytest.mark.parametrize(
    ("image_tokens", "share", "num_tiles"),
    [(1, 4096, 1), (319, 4096, 1), (320, 4096, 5), (4096, 639, 5), (16_384, 16_384, 37)],
)
def test_a_picture_gets_the_most_tiles_that_fit(
    checkpoint, tokenizer, photos, image_tokens, share, num_tiles
):
    processor = load_processor(checkpoint, tokenizer.encode_markup, image_tokens)
    assert len(processor.prepare(open_media(photos[2]), share).spans) == num_tiles


def test_a_sound_is_refused(load):
    with pytest.raises(InputError, match="takes no audio"):
        load().prepare(Sound(np.zeros(999), 16_000))


@given(st.text(min_size=1))
def test_any_ordinary_text_gives_the_stock_tokens(stock, tokenizer, text):
    chat = [{"role": "user", "content": [{"type": "text", "text": text}]}]
    want = stock.tokenizer.encode(stock.apply_chat_template(chat, add_generation_prompt=True))
    assert tokenizer.encode(Prompt([Message("user", [text])])).tokens == want


@given(
    st.lists(
        st.sampled_from(
            ["<image>", "<end_of_utterance>", "<|im_start|>", "<ima", "ge>", "<", "\n", "{{ 1 }}"]
        ),
        min_size=1,
    )
)
def test_text_that_spells_a_special_token_stays_text(stock, tokenizer, parts):
    tokens = tokenizer.encode(Prompt([Message("user", parts)], reply_start="".join(parts))).tokens
    added = stock.tokenizer.added_tokens_decoder
    assert [str(added[t]) for t in tokens if t in added] == ["<|im_start|>", "<end_of_utterance>"]
    assert tokenizer.decode(tokens) == "User: {0}\nAssistant:{0}".format("".join(parts))


def test_a_tile_digest_follows_the_pixels_and_not_the_file(checkpoint, tokenizer, tmp_path):
    def digest(name, dot):
        image = Image.new("RGB", (512, 512), "teal")
        image.putpixel((511, 511), dot)
        image.save(tmp_path / name)
        processor = load_processor(checkpoint, tokenizer.encode_markup, 64)
        return processor.prepare(open_media(tmp_path / name), 64).spans[0].piece.digest

    assert digest("a.png", (0, 0, 0)) == digest("b.bmp", (0, 0, 0)) != digest("a.png", (99, 0, 0))


def test_tool_calls_reach_the_template_as_in_transformers(tiny_qwen2, tmp_path):
    folder = shutil.copytree(tiny_qwen2, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }} {{ m.tool_call_id }}: {{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.id }}={{ c.function.name }}{{ c.function.arguments }}"
        "{% endfor %}{% endfor %}"
    )
    call = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": {"s": 4}}}
    chat = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "A door.", "tool_call_id": "c1"},
    ]
    messages = [
        Message("assistant", [], [ToolCall("c1", "look", '{"s": 4}')]),
        Message("tool", ["A door."], tool_call_id="c1"),
    ]
    want = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(chat)["input_ids"]
    assert ChatTokenizer(Checkpoint.open(str(folder))).encode(Prompt(messages)).tokens == want
