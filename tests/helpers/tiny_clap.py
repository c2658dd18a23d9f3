"""A tiny random CLAP, saved by Transformers itself."""

import torch
import transformers

from tests.helpers.tiny_diffusion import roberta_tokenizer


def save(folder):
    torch.manual_seed(0)
    text = {"hidden_size": 32, "intermediate_size": 37, "num_attention_heads": 4}
    text |= {"num_hidden_layers": 1, "vocab_size": 128}
    audio = {"patch_embeds_hidden_size": 4, "hidden_size": 32, "depths": [1] * 4}
    audio |= {"num_attention_heads": [1, 1, 2, 2]}
    config = transformers.ClapConfig(text_config=text, audio_config=audio, projection_dim=16)
    model = transformers.ClapModel(config)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    extractor = transformers.ClapFeatureExtractor(truncation="rand_trunc")
    transformers.ClapProcessor(extractor, roberta_tokenizer()).save_pretrained(folder)
    return folder
