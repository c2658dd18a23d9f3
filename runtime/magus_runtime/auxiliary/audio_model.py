"""Taking a Transformers model from the model pool."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch

from magus_engines.utils.pretrained import explained, loading
from magus_engines.utils.tf32 import without_tf32
from magus_engines.utils.thread_isolation import own_default_dtype
from magus_runtime.auxiliary.model_pool import MemoryNeed, ModelPool


class AudioModel(ABC):
    """Runs in torch and in fp32, unless a subclass has a runner of its own."""

    model_class: ClassVar[str]
    setting: ClassVar[str]

    def __init__(self, name: str, model_pool: ModelPool, device: torch.device) -> None:
        self.name, self._model_pool, self._device = name, model_pool, device
        self.backend = f"torch {device} fp32"

    @property
    def rate_hz(self) -> int:
        return self._processor.feature_extractor.sampling_rate

    def require_room(self) -> None:
        """Downloads no weights."""
        self._model_pool.require(self._need)

    def save(self, folder: Path) -> None:
        processor = self._processor
        self._module().save_pretrained(folder)
        processor.save_pretrained(folder)

    @contextmanager
    def _loaded(self) -> Iterator[Any]:
        def load(_: ExitStack) -> Any:
            module = self._module()
            with explained(self.name, self.setting), torch.inference_mode():
                return self._runner(module)

        with self._model_pool.use(self._need, load) as model, torch.inference_mode():
            yield model

    def _module(self) -> Any:
        with loading(self.name, self.setting), own_default_dtype():
            module = self._class.from_pretrained(self.name, dtype=torch.float32)
            if self._device.type == "cuda":
                without_tf32(module)
            return module.to(self._device)

    def _runner(self, module: Any) -> Any:
        return module

    @cached_property
    def _class(self) -> Any:
        import transformers

        return getattr(transformers, self.model_class)

    @cached_property
    def _processor(self) -> Any:
        with loading(self.name, self.setting):
            from transformers import AutoProcessor

            self._config()  # refuses another kind of model
            return AutoProcessor.from_pretrained(self.name)

    @cached_property
    def _need(self) -> MemoryNeed:
        with loading(self.name, self.setting), own_default_dtype(), torch.device("meta"):
            model = self._class(self._config())
        return MemoryNeed(self.name, 4 * model.num_parameters(), self._working_bytes(model.config))

    @abstractmethod
    def _working_bytes(self, config: Any) -> int: ...

    def _config(self) -> Any:
        from transformers import AutoConfig

        config, wanted = AutoConfig.from_pretrained(self.name), self._class.config_class
        if not isinstance(config, wanted):
            raise TypeError(f"it is {config.model_type}, not {wanted.model_type}")
        return config
