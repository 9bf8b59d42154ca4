"""How each library stores a 4-bit weight in a checkpoint.

A layout decodes a module's tensors to three matrices with a row for each output: the codes, and the
scale and the zero of each group of inputs. Codes and zeros are uint8, from 0 to 15.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from batchspec_kernels.gemm.packed import nibbles

# "groups" gives each input's group, where a checkpoint's groups are not runs of inputs (act-order).
Role = Literal["codes", "scales", "zeros", "groups"]


@dataclass(frozen=True)
class Part:
    suffix: str
    dtype: torch.dtype | None  # None allows any float of 16 bits or more.
    shape: Callable[[int, int, int], tuple[int, ...]]  # from the outputs, inputs and groups
    decode: Callable[[Tensor], Tensor] = lambda tensor: tensor


Layout = Mapping[Role, Part]


def _awq_nibbles(words: Tensor) -> Tensor:
    """A word holds its eight outputs in the order 0, 2, 4, 6, 1, 3, 5, 7."""
    return nibbles(words).view(len(words), -1, 2, 4).transpose(2, 3).flatten(1).T


_TRANSPOSED_SCALES = Part("scales", None, lambda n, k, g: (g, n), lambda scales: scales.T)

COMPRESSED_TENSORS: Layout = {
    "codes": Part("weight_packed", torch.int32, lambda n, k, g: (n, k // 8), nibbles),
    "scales": Part("weight_scale", None, lambda n, k, g: (n, g)),
    "zeros": Part(
        "weight_zero_point", torch.int32, lambda n, k, g: (-(-n // 8), g), lambda z: nibbles(z.T).T
    ),
    "groups": Part("weight_g_idx", torch.int32, lambda n, k, g: (k,)),
}
AWQ: Layout = {
    "codes": Part("qweight", torch.int32, lambda n, k, g: (k, n // 8), _awq_nibbles),
    "scales": _TRANSPOSED_SCALES,
    "zeros": Part("qzeros", torch.int32, lambda n, k, g: (g, n // 8), _awq_nibbles),
}
MXFP4: Layout = {
    "codes": Part(
        "blocks", torch.uint8, lambda n, k, g: (n, g, 16), lambda blocks: nibbles(blocks).flatten(1)
    ),
    "scales": Part("scales", torch.uint8, lambda n, k, g: (n, g)),
}


def gptq(version: int) -> Layout:
    """Version 1 subtracts one from each zero. A zero of 0 borrows from the next in its word."""
    ones = 0x11111111 if version == 1 else 0
    return {
        "codes": Part("qweight", torch.int32, lambda n, k, g: (k // 8, n), lambda w: nibbles(w.T)),
        "scales": _TRANSPOSED_SCALES,
        "zeros": Part(
            "qzeros", torch.int32, lambda n, k, g: (g, -(-n // 8)), lambda z: nibbles(z + ones).T
        ),
        "groups": Part("g_idx", torch.int32, lambda n, k, g: (k,)),
    }
