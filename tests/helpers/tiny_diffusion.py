"""Tiny random pipelines of the real architectures, saved by diffusers itself."""

import string

import diffusers
import torch
import transformers

_LETTERS = string.ascii_lowercase + string.digits + ",.<>|/"
_TEXT = {"hidden_size": 32, "intermediate_size": 37, "num_attention_heads": 4}
_TEXT |= {"num_hidden_layers": 1, "vocab_size": 128}
_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
_UNET = {
    "block_out_channels": (16, 32),
    "layers_per_block": 1,
    "norm_num_groups": 8,
    "attention_head_dim": 2,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
}

# What a profile says of each, besides its name.
RECIPES = {
    "image": {"width": 32, "height": 24, "steps": 4, "guidance": 5.0, "strength": 0.75},
    "video": {"width": 32, "height": 16, "frames": 9, "frames_per_s": 8, "steps": 3, "guidance": 5},
    "audio": {"duration_s": 0.25, "steps": 3, "guidance": 2.5},
}


def _vae(channels):
    return diffusers.AutoencoderKL(
        in_channels=channels,
        out_channels=channels,
        block_out_channels=(8, 16),
        norm_num_groups=4,
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
    )


def _ids(tokens):
    return {token: index for index, token in enumerate(tokens)}


def save_stable_diffusion(folder, **unet_changes):
    torch.manual_seed(0)
    vocab = _ids(["<|startoftext|>", "<|endoftext|>", *_LETTERS, *(f"{c}</w>" for c in _LETTERS)])
    text = transformers.CLIPTextConfig(**_TEXT, bos_token_id=0, eos_token_id=1, pad_token_id=1)
    diffusers.StableDiffusionPipeline(
        vae=_vae(3),
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=transformers.CLIPTokenizer(vocab, [], model_max_length=77),
        unet=diffusers.UNet2DConditionModel(16, cross_attention_dim=32, **_UNET, **unet_changes),
        scheduler=diffusers.EulerAncestralDiscreteScheduler(**_BETAS, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)
    return folder


def roberta_tokenizer():
    vocab = _ids(["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *_LETTERS])
    return transformers.RobertaTokenizer(vocab, [], model_max_length=77)


def save_audioldm(folder):
    torch.manual_seed(0)
    text = transformers.ClapTextConfig(**_TEXT, projection_dim=24)
    vocoder = transformers.SpeechT5HifiGanConfig(
        model_in_dim=8,
        upsample_initial_channel=16,
        upsample_rates=[10, 16],
        upsample_kernel_sizes=[20, 32],
        resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[1, 3]],
        normalize_before=False,
        initializer_range=0.1,
    )
    unet = diffusers.UNet2DConditionModel(
        16,
        cross_attention_dim=(16, 32),
        class_embed_type="simple_projection",
        projection_class_embeddings_input_dim=24,
        class_embeddings_concat=True,
        **_UNET,
    )
    diffusers.AudioLDMPipeline(
        vae=_vae(1),
        text_encoder=transformers.ClapTextModelWithProjection(text),
        tokenizer=roberta_tokenizer(),
        unet=unet,
        scheduler=diffusers.DDIMScheduler(**_BETAS, clip_sample=False, set_alpha_to_one=False),
        vocoder=transformers.SpeechT5HifiGan(vocoder),
    ).save_pretrained(folder)
    return folder
