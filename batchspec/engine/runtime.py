"""A loaded model with its drafter and loop: the owner of all device memory."""

import gc
import logging
import weakref
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedTokenizerBase

from batchspec.core.checkpoint import Checkpoint
from batchspec.core.errors import BatchspecError
from batchspec.core.generation_config import unapplied_settings
from batchspec.core.options import DrafterOptions, EngineOptions, ModelOptions
from batchspec.device.choice import choose_device
from batchspec.drafters.load import layers_read, prepare_drafter, resolve_auto
from batchspec.drafters.protocol import Drafter
from batchspec.engine.limits import Settings
from batchspec.engine.loop import Loop
from batchspec.engine.worker.ranks import Ranks
from batchspec.models.config import read_spec
from batchspec.models.load import check_ranks, choose_dtype, load_model
from batchspec.models.quantization import with_precision
from batchspec.text.detokenize import Detokenizer

if TYPE_CHECKING:
    from batchspec.engine.logits.grammars import Grammars

log = logging.getLogger(__name__)


def eos_ids(checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    model = checkpoint.read_json("config.json")
    declared = [
        checkpoint.read_json("generation_config.json"),
        model,
        model.get("text_config") or {},
    ]
    ids = [tokenizer.eos_token_id, *(config.get("eos_token_id") for config in declared)]
    lists = [id_ if isinstance(id_, list) else [id_] for id_ in ids if id_ is not None]
    return frozenset().union(*lists)


@dataclass
class _Speculation:
    kind: str = "none"
    drafter: Drafter | None = None
    fixed: bool = False
    enabled: bool = False

    @classmethod
    def of(cls, options: DrafterOptions, drafter: Drafter | None) -> "_Speculation":
        return cls(options.kind, drafter, options.tokens != "auto", drafter is not None)


class Runtime:
    def __init__(
        self,
        checkpoint: Checkpoint,
        model: ModelOptions,
        engine: EngineOptions,
        drafter: DrafterOptions,
    ) -> None:
        spec, device = with_precision(read_spec(checkpoint), model), choose_device(engine.device)
        self.tokenizer = checkpoint.tokenizer()
        self.detokenizer = Detokenizer(self.tokenizer)
        self.generation_config = checkpoint.read_json("generation_config.json")
        for name, value in unapplied_settings(checkpoint).items():
            log.warning("the model suggests %s=%.200s, which is not applied", name, value)
        self.eos_ids = eos_ids(checkpoint, self.tokenizer)

        drafter = resolve_auto(drafter, spec)
        build_drafter = prepare_drafter(drafter, spec, self.tokenizer)
        dtype = choose_dtype(model.dtype, spec, device)
        self.gpus, self.ranks = engine.gpus, Ranks()
        if engine.gpus > 1:
            from batchspec.engine.parallel.team import Team  # It loads torch.distributed.

            spec = replace(spec, whole_kv_layers=layers_read(drafter, spec, self.tokenizer))
            check_ranks(spec, dtype, engine.gpus)
            self.ranks = Team(checkpoint, model, spec, dtype, device, engine.gpus)
        weakref.finalize(self, self.ranks.close)
        try:
            self.target = load_model(spec, checkpoint, dtype, device, True, self.ranks.split)
            self.ranks.check_agreement(self.target)
            self._start(engine, _Speculation.of(drafter, build_drafter(self.target)))
        except BaseException:
            self.ranks.close()
            raise

    def _start(self, engine: EngineOptions, speculation: _Speculation) -> None:
        device = self.target.device
        self.dtype_name = str(self.target.dtype).removeprefix("torch.")
        self.device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        self._settings = Settings(
            max_requests=None if engine.max_requests == "auto" else engine.max_requests,
            kv_cache_tokens=None if engine.kv_cache_tokens == "auto" else engine.kv_cache_tokens,
        )
        self._speculation = speculation
        self._loop: Loop | None = self._build_loop()

    def close(self) -> None:
        """Ends the other ranks, if there are any. Their collectives' graphs must go first."""
        if self.gpus > 1:
            if self._loop:
                self._loop.close()
            gc.collect()
            self.ranks.close()

    @property
    def loop(self) -> Loop:
        if self._loop is None:  # A swap failed half-way.
            self._loop = self._build_loop()
        return self._loop

    @cached_property
    def grammars(self) -> "Grammars":
        from batchspec.engine.logits.grammars import Grammars

        return Grammars(self.tokenizer, self.target.spec.vocab, self.eos_ids)

    @property
    def speculation(self) -> str:
        return self._speculation.kind if self._speculation.enabled else "none"

    def set_speculating(self, enabled: bool) -> None:
        if enabled and self._speculation.drafter is None:
            raise BatchspecError("there is no drafter to enable again; name one")
        self.loop.set_speculating(enabled)
        self._speculation.enabled = enabled

    def swap_drafter(self, options: DrafterOptions) -> None:
        """Rebuilds the KV cache, sized for both models. A refused drafter changes nothing."""
        options = resolve_auto(options, self.target.spec)
        build_drafter = prepare_drafter(options, self.target.spec, self.tokenizer)
        if self.gpus > 1:
            spec = self.target.spec
            if layers_read(options, spec, self.tokenizer) - spec.whole_kv_layers:
                raise BatchspecError(
                    f"drafter={options.kind} reads KV heads that lie on other GPUs; "
                    "give it to Engine(), which then keeps them together"
                )
        self._loop = None
        if options.kind == "none":
            self._speculation = _Speculation()  # Its memory should go to the new cache.
        gc.collect()
        # Otherwise the new drafter is carved out of the old cache, and keeps it all reserved.
        torch.cuda.empty_cache()
        previous = self._speculation
        try:
            self._speculation = _Speculation.of(options, build_drafter(self.target))
            self._loop = self._build_loop()
        except BaseException:
            self._speculation = previous
            raise

    def _build_loop(self) -> Loop:
        loop = Loop(
            self.target,
            self._speculation.drafter,
            self._speculation.fixed,
            self._settings,
            self.ranks,
        )
        loop.set_speculating(self._speculation.enabled)
        spec = self.target.spec
        weights = ", FP8 weights" * bool(spec.fp8) + ", 4-bit weights" * bool(spec.w4a16)
        log.info(
            "%s on %s in %s: %s; drafter=%s, up to %d requests, KV cache of %d tokens",
            spec.name,
            f"{self.gpus} x " * (self.gpus > 1) + self.device_name,
            self.dtype_name + weights + ", FP8 KV cache" * spec.fp8_cache,
            self._mode(loop),
            self._speculation.kind,
            loop.limits.requests,
            loop.limits.cache_tokens,
        )
        return loop

    def _mode(self, loop: Loop) -> str:
        """Tells which path the model takes, and whether its text is exact."""
        spec, drafter = self.target.spec, self._speculation.drafter
        on_gpu = self.target.device.type == "cuda"
        path = "fused path"
        if spec.hf_reason:
            path = f"transformers' own modules (for its {spec.hf_reason})"
            path += f", context of {spec.context}"
        kernels = f"Triton kernels, {'' if loop.graphs else 'no '}CUDA graphs"
        exactness = "batch-invariant"
        if spec.hf_reason or not on_gpu:
            exactness = "not batch-invariant: batch size and drafts can change the text by rounding"
        elif drafter and drafter.branches:
            exactness = "not batch-invariant: draft trees can change the text through rounding"
        return f"{path}, {kernels if on_gpu else 'PyTorch kernels'}, {exactness}"
