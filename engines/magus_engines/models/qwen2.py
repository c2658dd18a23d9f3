"""Qwen2 and Qwen2.5: Llama's block, with biases on the queries, keys and values."""

from magus_engines.models.llama import Llama


class Qwen2(Llama):
    title = "Qwen2"
    defaults = Llama.defaults | {"vocab_size": 151_936, "max_position_embeddings": 32_768}
