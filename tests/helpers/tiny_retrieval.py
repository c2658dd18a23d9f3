"""A tiny random CLIP or SigLIP, saved by Transformers itself."""

import math

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

FRAME_PX, CONTEXT_TOKENS = 32, 12
_WORDS = ["<unk>", "<pad>", "<end>", "a", "red", "green", "blue", "kite", "on", "the", "hill"]


def save(folder, family):
    torch.manual_seed(0)
    tower = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    tower |= {"num_hidden_layers": 2}
    text = tower | {"vocab_size": 128, "max_position_embeddings": CONTEXT_TOKENS}
    text |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 127}
    vision = tower | {"image_size": FRAME_PX, "patch_size": 8}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    model = transformers.AutoModel.from_config(config)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    model.logit_scale.data.fill_(math.log(100))
    model.save_pretrained(folder)

    vocabulary = {word: id_ for id_, word in enumerate(_WORDS)} | {"<end>": 127}
    words = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing("$A <end>", None, [("<end>", 127)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    tokenizer.save_pretrained(folder)
    square = {"height": FRAME_PX, "width": FRAME_PX}
    if family == "siglip":
        images = transformers.SiglipImageProcessor(size=square)
    else:
        images = transformers.CLIPImageProcessor(size={"shortest_edge": FRAME_PX}, crop_size=square)
    images.save_pretrained(folder)
    return folder
