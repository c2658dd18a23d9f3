"""What a recording sounds like: the names of sounds that CLAP finds nearest to it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from magus_runtime.auxiliary.audio_model import AudioModel
from magus_runtime.media.clips import Samples

_NAMES = """
    a man speaking, a woman speaking, a child speaking, a crowd talking, whispering, shouting,
    laughter, crying, a baby crying, coughing, sneezing, snoring, breathing, whistling, applause,
    cheering, footsteps, singing, a choir, a dog barking, a cat meowing, a cat purring,
    birds singing, a crow cawing, an owl hooting, a rooster crowing, hens clucking, ducks quacking,
    seagulls, a cow mooing, sheep bleating, a pig grunting, a horse neighing, hooves galloping,
    a wolf howling, a lion roaring, frogs croaking, insects buzzing, crickets chirping, rain,
    thunder, wind, sea waves, a stream, water dripping, water pouring, a toilet flushing,
    a fire crackling, leaves rustling, a car engine, traffic, a car horn, a motorcycle, a train,
    an airplane, a helicopter, a boat, a siren, an alarm, a telephone ringing, a doorbell,
    church bells, a clock ticking, beeping, knocking, a door creaking, a door slamming,
    glass breaking, dishes clattering, food frying, typing, a vacuum cleaner, a washing machine,
    a chainsaw, a drill, hammering, sawing, machinery humming, a gunshot, an explosion, fireworks,
    a ball bouncing, a piano, an acoustic guitar, an electric guitar, a violin, a cello, a flute,
    a trumpet, a saxophone, drums, an organ, an orchestra, rock music, jazz, electronic music,
    hip hop, pop music, folk music, static noise, a steady tone
"""
SOUNDS = [name.strip() for name in _NAMES.split(",")]
_MAX_NAMES = 3
_MIN_SHARE = 0.1  # of the probability; the likeliest is named in any case
_BATCH_WINDOWS = 4
_WINDOW_BYTES = 32 * 2**20  # of activations


class Clap(AudioModel):
    model_class, setting = "ClapModel", "hearing.sound"
    _name_vectors: Tensor | None = None

    def name_sounds(self, samples: Samples) -> list[str]:
        """Likeliest first."""
        shares, order = self.probabilities(samples).topk(_MAX_NAMES)
        return [SOUNDS[i] for i in order[: max(1, int((shares >= _MIN_SHARE).sum()))].tolist()]

    def probabilities(self, samples: Samples) -> Tensor:
        """For each of `SOUNDS`, averaged over the recording."""
        extractor = self._processor.feature_extractor
        # In windows, because the extractor would cut a random one out of a longer recording.
        windows = torch.from_numpy(samples).tensor_split(
            -(-len(samples) // extractor.nb_max_samples)
        )
        inputs = extractor(
            [window.numpy() for window in windows], sampling_rate=self.rate_hz, return_tensors="pt"
        )
        with self._loaded() as model:
            features = []
            for rows in torch.arange(len(windows)).split(_BATCH_WINDOWS):
                batch = {name: x[rows].to(self._device) for name, x in inputs.items()}
                features.append(model.get_audio_features(**batch).pooler_output)
            vectors = F.normalize(torch.cat(features))
            logits = model.logit_scale_a.exp() * vectors @ self._encoded_names(model).T
        return logits.softmax(dim=1).mean(dim=0)

    def _working_bytes(self, config: Any) -> int:
        return _BATCH_WINDOWS * _WINDOW_BYTES

    def _encoded_names(self, model: Any) -> Tensor:
        if self._name_vectors is None:
            texts = [f"the sound of {name}" for name in SOUNDS]
            inputs = self._processor.tokenizer(texts, padding=True, return_tensors="pt")
            features = model.get_text_features(**inputs.to(self._device))
            self._name_vectors = F.normalize(features.pooler_output)
        return self._name_vectors
