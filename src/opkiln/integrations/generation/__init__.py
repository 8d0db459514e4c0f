"""`model.generate` on a cache at fixed addresses, a CUDA graph and a few fused kernels a layer.

transformers still reads the arguments and prepares the call. Only its decoding loop is replaced.
In the order of a call, the modules here are:

- `coverage` and `session`: whether the call is ours, and its course if so.
- `decoders`, `decoder`, `prompt` and `cache`: the model's passes on a cache at fixed addresses.
- `graph`: from such a pass to a graph, by `recording`, `patterns`, `fusions`, `rewriting` and
  `capture`.
- `loop` and `warpers`: choosing tokens, and stopping.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch

Note = Callable[[str, str | None], None]
# The tests add "cpu", where the fused kernels run in the simulator.
DEVICES = {"cuda"}


class Generation:
    """What is kept between one model's calls of `generate`."""

    def __init__(self) -> None:
        self._keeper: Any = None

    def __call__(self, model: Any, note: Note, /, *args: Any, **kwargs: Any) -> Any:
        plain = type(model).generate
        mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)
        if mixin is None or plain is not mixin.generate:
            reason = "the model has a generate of its own"
        elif model.device.type not in DEVICES:
            reason = f"the model is on the {model.device.type}"
            self._keeper = None
        elif args[10:] or kwargs.get("custom_generate") or kwargs.get("trust_remote_code"):
            reason = "the call may bring its own decoding loop"
        else:
            from opkiln.integrations.generation.decoders import Keeper

            self._keeper = self._keeper or Keeper()
            return plain(_StandIn(model, note, self._keeper), *args, **kwargs)
        note("generate", reason)
        return plain(model, *args, **kwargs)


class _StandIn:
    """The model as `generate` sees it. That looks the decoding loop up on the type of `self`."""

    def __init__(self, model: Any, note: Note, keeper: Any) -> None:
        self.__model, self.__note, self.__keeper = model, note, keeper

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__model, name)

    def _beam_search(self, *args: Any, **kwargs: Any) -> Any:
        self.__note("generate", "the call is a beam search")
        return type(self.__model)._beam_search(self.__model, *args, **kwargs)

    def _assisted_decoding(self, *args: Any, inputs_tensor: Any = None, **kwargs: Any) -> Any:
        self.__note("generate", "the call is assisted decoding")
        loop = type(self.__model)._assisted_decoding
        return loop(self.__model, *args, inputs_tensor=inputs_tensor, **kwargs)

    def _sample(self, ids: Any, **kwargs: Any) -> Any:
        from opkiln.integrations.generation.recording import Uncovered
        from opkiln.integrations.generation.session import Session

        model, keywords = self.__model, dict(kwargs)
        names = ("logits_processor", "stopping_criteria", "streamer", "generation_config")
        *helpers, config = (keywords.pop(name, None) for name in names)
        keywords.pop("tokenizer", None)
        with torch.cuda.device(ids.device) if ids.is_cuda else contextlib.nullcontext():
            try:
                if keywords.pop("synced_gpus", False):
                    raise Uncovered("the call keeps several GPUs in step")
                session = Session(model, self.__keeper, ids, config, keywords)
            except Uncovered as reason:
                self.__note("generate", str(reason))
            else:
                self.__note("generate", None)
                self.__note("generate (fused)", session.decoder.graph.unfused)
                return session.run(*helpers)
        return type(model)._sample(model, ids, **kwargs)
