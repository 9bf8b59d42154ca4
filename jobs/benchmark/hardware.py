"""An estimate of the most that plain decoding could reach on this GPU.

All prompts are read at the card's rate of arithmetic. Then all requests decode together, and a
step takes as long as its products or as reading the weights, plus reading the KV. Nothing else
costs time, and nothing overlaps. Drafts can exceed it, since they save steps and reads of KV.

A step reads only the experts that its tokens choose, which are taken to be chosen evenly at random.
FP8 weights take half the bytes, and half the time to multiply.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from triton.testing import do_bench

from batchspec.models.spec import ModelSpec


@dataclass(frozen=True)
class Card:
    bytes_per_s: float
    flops_per_s: float

    @classmethod
    def measure(cls, device: torch.device) -> "Card":
        """A large copy, and a large product, each kept up for long enough to warm the card."""
        source, copy = torch.ones(2, 2**31, dtype=torch.uint8, device=device)
        x = torch.randn(8192, 8192, dtype=torch.bfloat16, device=device)
        copying, multiplying = (
            do_bench(work, warmup=100, rep=200, return_mode="median") / 1000
            for work in (lambda: copy.copy_(source), lambda: x @ x.T)
        )
        return cls(2 * len(source) / copying, 2 * len(x) ** 3 / multiplying)

    def plain_seconds(
        self, spec: ModelSpec, value_bytes: int, prompts: Sequence[int], outputs: Sequence[int]
    ) -> float:
        """For requests with these many tokens."""
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        head = spec.vocab * spec.hidden
        used = _layer_weights(spec, np.array(1))  # by one token
        prefill = sum(2 * n * (used + n * queries * spec.layers) for n in prompts)

        step = np.arange(1, max(outputs))[:, None]
        running = step < np.array(outputs)  # [steps, requests]
        products = np.maximum(
            2 * (used + head) * running.sum(1) / self.flops_per_s,
            (_layer_weights(spec, running.sum(1)) + head) * value_bytes / self.bytes_per_s,
        )
        kv = ((np.array(prompts) + step) * running).sum() * 2 * keys * spec.layers
        kv *= 1 if spec.fp8_cache else value_bytes
        return float(prefill / self.flops_per_s + products.sum() + kv / self.bytes_per_s)


def _layer_weights(spec: ModelSpec, tokens: NDArray[np.int64]) -> NDArray[np.float64]:
    """That steps of so many tokens read, where one in FP8 counts as a half."""
    width = np.full(tokens.shape, spec.layers * 3.0 * spec.intermediate)
    if experts := spec.experts:
        read = experts.count * (1 - (1 - experts.active / experts.count) ** tokens)
        sparse = experts.count + 3 * read * experts.intermediate  # the router, and the experts
        width += len(experts.layers) * (sparse - 3 * spec.intermediate)
    width += spec.layers * 2 * (spec.heads + spec.kv_heads) * spec.head_dim
    return spec.hidden * width / (2 if spec.fp8 else 1)
