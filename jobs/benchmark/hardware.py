"""An estimate of the most that plain decoding could reach on this GPU.

All prompts are read at the GPU's rate of arithmetic. Then all requests decode together, and a
step takes as long as its matmuls or as reading the weights, plus reading the KV. Nothing else
costs time, and nothing overlaps. Drafts can exceed it, since they save steps and reads of KV.

A step reads only the experts that its tokens choose, which are taken to be chosen evenly at random.
FP8 weights take half the bytes, and half the time to multiply; 4-bit weights take a quarter of the
bytes, and the full time. A sliding layer reads only the keys in its window. A recurrent layer reads
each request's matrix once a step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from triton.testing import do_bench

from batchspec.cache.spec import KVSpec
from batchspec.layers.linear.base import Linear
from batchspec.layers.linear.w4a16 import W4A16Linear
from batchspec.models.decoder import Decoder
from batchspec_kernels.attention.paging import PAGE_SIZE


@dataclass(frozen=True)
class Gpu:
    bytes_per_s: float
    flops_per_s: float

    @classmethod
    def measure(cls, device: torch.device) -> "Gpu":
        """A large copy, and a large matmul, each kept up for long enough to warm the GPU."""
        source, copy = torch.ones(2, 2**31, dtype=torch.uint8, device=device)
        x = torch.randn(8192, 8192, dtype=torch.bfloat16, device=device)
        copying, multiplying = (
            do_bench(work, warmup=100, rep=200, return_mode="median") / 1000
            for work in (lambda: copy.copy_(source), lambda: x @ x.T)
        )
        return cls(2 * len(source) / copying, 2 * len(x) ** 3 / multiplying)

    def plain_seconds(
        self, model: Decoder, prompts: Sequence[int], outputs: Sequence[int]
    ) -> float:
        """Returns the time for requests with these many tokens."""
        step = np.arange(1, max(outputs))[:, None]
        running = step < np.array(outputs)  # [steps, requests]
        lengths, prefilled = np.array(prompts) + step, np.array(prompts, np.float64)
        head, used = model.lm_head.weight.nbytes, _layer_bytes(model, np.array(1), _multiplied)
        flops_per_byte = 2 / model.dtype.itemsize
        prefill, kv = flops_per_byte * used * prefilled.sum(), 0.0
        for layer in model.layers:
            state = layer.mixer.state
            if not isinstance(state, KVSpec):
                kv += running.sum() * 4 * state.value_heads * state.head_dim**2
                continue
            window = state.window or np.inf
            pairs = (prefilled**2 - np.maximum(prefilled - window, 0) ** 2).sum() / 2
            prefill += 4 * pairs * layer.mixer.out_proj.inputs
            kv += (np.minimum(lengths, window) * running).sum() * state.page_bytes / PAGE_SIZE
        matmuls = np.maximum(
            flops_per_byte * (used + head) * running.sum(1) / self.flops_per_s,
            (_layer_bytes(model, running.sum(1)) + head) / self.bytes_per_s,
        )
        return float(prefill / self.flops_per_s + matmuls.sum() + kv / self.bytes_per_s)


def _read(layer: Linear) -> int:
    return layer.weight.nbytes + (
        layer.packed.scales.nbytes if isinstance(layer, W4A16Linear) else 0
    )


def _multiplied(layer: Linear) -> int:
    return layer.weight.nbytes * (4 if isinstance(layer, W4A16Linear) else 1)


def _layer_bytes(
    model: Decoder, tokens: NDArray[np.int64], size: Callable[[Linear], int] = _read
) -> NDArray[np.float64]:
    """Returns the bytes of the layers' weights that steps of so many tokens use."""
    total = np.zeros(tokens.shape)
    for layer in model.layers:
        mlp, share = layer.mlp, 1.0
        total += size(layer.mixer.in_proj) + size(layer.mixer.out_proj)
        if hasattr(mlp, "experts"):
            total += size(mlp.router)
            if shared := mlp.shared:
                total += size(shared.gate_up) + size(shared.down)
            mlp = mlp.experts
            share = 1 - (1 - mlp.spec.top_k / mlp.spec.experts) ** tokens
        total += share * (size(mlp.gate_up) + size(mlp.down))
    return total
