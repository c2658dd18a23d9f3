"""Tiny random chat models: some that think, and two of architectures that magus lacks."""

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

_WORDS = "user system assistant model thought What is it? Why? Be brief. A B yes no Yes No\n\n" * 3
SPECIAL = ["<s>", "</s>", "<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>"]
SPECIAL += ["<image>", "<img>", "</img>", "<video>"]
UNMARKED = ["<think>", "</think>", "<tool_call>"]  # as in Qwen's vocabulary

_TURNS = (
    "{% for m in messages %}<|turn>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ part.text or '<image>\n' }}{% endfor %}{% endif %}"
    "<turn|>\n{% endfor %}<|turn>assistant{{ '\n' }}"
)
# By who opens a thought.
TEMPLATES = {
    "model": _TURNS + "{% if enable_thinking is false %}<think>\n\n</think>{{ '\n\n' }}{% endif %}",
    "prompt": _TURNS + "<think>{{ '\n' }}",
    "channel": "{{ '<|think|>' if enable_thinking }}{# drops all to <channel|> #}" + _TURNS,
    "nobody": _TURNS,
}
# As LLaVA's: only lists, the pictures first, and the first token left to the tokenizer.
_PICTURES_FIRST = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content if part.type == 'image' %}"
    "<image>{% endfor %}{% for part in m.content %}{{ part.text }}{% endfor %} {% endfor %}model:"
)
_TEXT = {"vocab_size": 448, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512}
_VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_VISION |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}


def make_tokenizer(template, is_sentencepiece=False, **named):
    tokenizer, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if is_sentencepiece:  # whose pieces cannot be tokenized apart: only the first gets a space
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(33, 127)), "\n"]
    trainer = trainers.BpeTrainer(vocab_size=320, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*_WORDS.split("?"), *["yes", "no"] * 9], trainer)
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(t, normalized=t == "<tool_call>") for t in UNMARKED])
    if is_sentencepiece:
        first = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=first)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="<turn|>",
        chat_template=template,
        extra_special_tokens=named,
    )


def _save(folder, model, processor):
    """With settings in generation_config.json that magus does not follow."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.data = 1 + 0.2 * noise if "norm" in name and "weight" in name else 0.3 * noise
    tokenizer, head = getattr(processor, "tokenizer", processor), model.get_output_embeddings()
    ends = tokenizer.convert_tokens_to_ids(["</s>", "<turn|>"])
    # It writes only letters and digits, so that no reply ends or is blank by chance.
    texts = (tokenizer.decode([token]).strip() for token in range(len(head.weight)))
    head.weight.data[[not (text.isascii() and text.isalnum()) for text in texts]] = 0
    model.generation_config = transformers.GenerationConfig(
        eos_token_id=ends[:1], do_sample=True, top_k=3, repetition_penalty=5.0
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def save_text_model(folder, template, kind="qwen3", **keys):
    config = transformers.AutoConfig.for_model(kind, **_TEXT | keys, head_dim=16)
    model = transformers.AutoModelForCausalLM.from_config(config)
    return _save(folder, model, make_tokenizer(template))


def save_llava(folder):
    tokenizer = make_tokenizer(None, is_sentencepiece=True, image_token="<image>")
    config = transformers.LlavaConfig(
        vision_config={"model_type": "clip_vision_model"} | _VISION,
        text_config={"model_type": "llama"} | _TEXT,
        image_token_index=tokenizer.image_token_id,
    )
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(**sizes),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_PICTURES_FIRST,
    )
    return _save(folder, transformers.LlavaForConditionalGeneration(config), processor)


def save_internvl(folder):
    named = {"start_image_token": "<img>", "end_image_token": "</img>", "video_token": "<video>"}
    tokenizer = make_tokenizer(None, context_image_token="<image>", **named)
    config = transformers.InternVLConfig(
        vision_config=_VISION,
        text_config={"model_type": "qwen2"} | _TEXT,
        image_token_id=tokenizer.context_image_token_id,
    )
    processor = transformers.InternVLProcessor(
        transformers.GotOcr2ImageProcessor(size={"height": 32, "width": 32}, max_patches=4),
        tokenizer,
        transformers.InternVLVideoProcessor(),
        image_seq_length=4,
        chat_template=TEMPLATES["model"],
    )
    return _save(folder, transformers.InternVLForConditionalGeneration(config), processor)
