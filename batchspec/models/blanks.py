"""Strict loading of Hugging Face tensors into the fused layout."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.models.spec import Experts, Fp8, ModelSpec
from batchspec.models.weights import Layer, Linear
from batchspec_kernels.gemm.fp8 import FP8, GROUP, quantize_rows_ref

_SCALES = (".weight_scale", ".weight_scale_inv")  # despite its name, the second multiplies too


class Blanks:
    """Hands out the tensors that a model needs, then fills them from a checkpoint by name."""

    def __init__(self, model: str, dtype: torch.dtype, device: torch.device) -> None:
        self._model, self._dtype, self._device = model, dtype, device
        self._parts: dict[str, Tensor] = {}  # checkpoint name -> the part of a tensor that it fills
        self._scales: dict[str, Tensor] = {}  # likewise, by the name of a weight in FP8
        self._scaled: set[str] = set()  # those whose scales are filled
        self.unfilled: set[str] = set()

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (*self._parts.values(), *self._scales.values()))

    def weight(self, module: str, rows: int, *trailing: int) -> Tensor:
        return self._fused({f"{module}.weight": rows}, *trailing)

    def linear(
        self, outputs: dict[str, int], inputs: int, bias: bool = False, fp8: Fp8 | None = None
    ) -> Linear:
        """The modules in `outputs`, each with its size, as one product."""

        def names(suffix: str) -> dict[str, int]:
            return {f"{module}.{suffix}": size for module, size in outputs.items()}

        weight, scales = self._fused(names("weight"), inputs, dtype=FP8 if fp8 else None), None
        if fp8:
            groups = -(-inputs // GROUP) if fp8.grouped else 1
            scales = weight.new_empty(groups, len(weight), dtype=torch.float32)
            parts = scales.split(list(outputs.values()), dim=1)
            self._scales.update(zip(names("weight"), parts, strict=True))
        return Linear(weight, self._fused(names("bias")) if bias else None, scales)

    def layer(
        self,
        prefix: str,
        spec: ModelSpec,
        inputs: int | None = None,
        normed: bool = True,
        experts: Experts | None = None,
    ) -> Layer:
        """`inputs` is the width that attention reads, if that is not the hidden size."""
        attention, mlp, hidden = f"{prefix}.self_attn", f"{prefix}.mlp", spec.hidden
        q, kv, wide = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim, spec.intermediate
        qkv = {f"{attention}.q_proj": q, f"{attention}.k_proj": kv, f"{attention}.v_proj": kv}
        mlps = [f"{mlp}.experts.{index}" for index in range(experts.count)] if experts else [mlp]
        wide, linear = experts.intermediate if experts else wide, partial(self.linear, fp8=spec.fp8)
        gate_up = {f"{each}.{half}_proj": wide for each in mlps for half in ("gate", "up")}
        return Layer(
            attention_norm=self.weight(f"{prefix}.input_layernorm", hidden) if normed else None,
            qkv=linear(qkv, inputs or hidden, spec.qkv_bias),
            q_norm=self.weight(f"{attention}.q_norm", spec.head_dim) if spec.qk_norm else None,
            k_norm=self.weight(f"{attention}.k_norm", spec.head_dim) if spec.qk_norm else None,
            output=linear({f"{attention}.o_proj": hidden}, q, spec.output_bias),
            mlp_norm=self.weight(f"{prefix}.post_attention_layernorm", hidden),
            gate_up=linear(gate_up, hidden, spec.mlp_bias),
            down=linear({f"{each}.down_proj": hidden for each in mlps}, wide, spec.mlp_bias),
            router=self.linear({f"{mlp}.gate": experts.count}, hidden) if experts else None,
        )

    def fill(self, tensors: Iterable[tuple[str, Tensor]], optional: Iterable[str] = ()) -> None:
        """Copy the tensors in one at a time, so that the host never holds the whole model."""
        model = self._model
        for name, tensor in tensors:
            if name.endswith("rotary_emb.inv_freq"):  # older checkpoints store this derived buffer
                continue
            if name.endswith(_SCALES) and (weight := name.rpartition("_scale")[0]) in self._scales:
                self._fill_scales(weight, tensor)
                continue
            if name not in self._parts:
                raise BatchspecError(
                    f"{model} has a tensor that its config does not explain: {name}"
                )
            if tensor.shape != self._parts[name].shape:
                raise BatchspecError(
                    f"{model}: {name} has shape {list(tensor.shape)}, "
                    f"but the config implies {list(self._parts[name].shape)}"
                )
            part = self._parts[name]
            if tensor.dtype != part.dtype:
                if not tensor.is_floating_point() or tensor.element_size() < 2:
                    raise BatchspecError(
                        f"{model}: {name} is quantized ({tensor.dtype}): not supported"
                    )
                if name in self._scales:
                    tensor, scales = quantize_rows_ref(tensor.to(self._device))
                    self._fill_scales(name, scales[:, None])
            part.copy_(tensor)
            self.unfilled.discard(name)
        self.require(self.unfilled - set(optional))
        if unscaled := self._scales.keys() - self._scaled:
            raise BatchspecError(f"{model} lacks the scales of {min(unscaled)}")

    def require(self, names: set[str]) -> None:
        if missing := names & self.unfilled:
            raise BatchspecError(
                f"{self._model} lacks {len(missing)} tensors, such as {min(missing)}"
            )

    def _fill_scales(self, name: str, given: Tensor) -> None:
        """From one scale, one for each output, or one for each block."""
        groups, outputs = (part := self._scales[name]).shape
        if name in self._scaled:
            raise BatchspecError(f"{self._model}: {name} has scales, but is not in FP8")
        if given.shape == (-(-outputs // GROUP), groups):
            given = given.repeat_interleave(GROUP, 0)[:outputs]
        elif given.shape not in ((), (1,), (1, 1), (outputs,), (outputs, 1)):
            raise BatchspecError(
                f"{self._model}: the scales of {name} have shape {list(given.shape)}, which its "
                "quantization_config does not explain"
            )
        part.copy_(given.T if given.ndim == 2 else given)
        self._scaled.add(name)

    def _fused(
        self, sizes: dict[str, int], *trailing: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        shape = (sum(sizes.values()), *trailing)
        whole = torch.empty(shape, dtype=dtype or self._dtype, device=self._device)
        self._parts.update(zip(sizes, whole.split(list(sizes.values())), strict=True))
        self.unfilled.update(sizes)
        return whole
