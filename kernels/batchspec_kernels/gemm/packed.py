"""How 4-bit weights lie in memory, and how a kernel widens them.

A weight is the left operand of the tensor cores, which they read from registers. The layout gives
each thread its own registers' values in one 16-byte load, so no widened value ever moves.

A fragment holds 16 outputs by 64 inputs in 128 words, four for each thread of a warp:

    output = 2 r + h                    word = 16 r + 4 c + 2 h + b
    input = 32 b + 8 i + 2 c + e        nibble = 4 e + i

Thread 4 r + c gets two neighbouring outputs. A gated layer alternates gate and up, so that its
activation needs no other thread. One shift and mask of a word gives two neighbouring inputs.
"""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchspec_kernels.device import INTERPRETED

FRAGMENT_OUTPUTS, FRAGMENT_INPUTS = 16, 64
GROUPS = (32, 64, 128)  # inputs that may share a scale
MXFP4_GROUP = 32
SYMMETRIC_ZERO = 8
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# An E2M1 code's bits, moved into a bf16, give its value times 2 ** -126. The scale makes up for all
# but 2 ** -24 of that, so one multiplication widens a weight, and the sum is corrected at the end.
_SHORTFALL = 24
MXFP4_LARGEST_SCALE = 254 - (126 - _SHORTFALL)  # as a byte; it stands for 2 ** 25
_SCALE_SHIFT = tl.constexpr((126 - _SHORTFALL) * 0x00800080)
MXFP4_CORRECTION = tl.constexpr(2.0**_SHORTFALL)


@dataclass(frozen=True)
class Packed:
    """INT4 weights are (code - zero) * scale, and MXFP4 weights E2M1(code) * 2 ** (scale - 127)."""

    words: Tensor  # [outputs / 16, inputs * 2] int32
    # INT4: [outputs / 16, groups, 1 or 2, 16] in the activations' dtype. Any second row holds the
    # zeros, plus `code_offset`. MXFP4: [outputs / 16, inputs / 64, 16, 2] uint8.
    scales: Tensor
    group: int

    @property
    def outputs(self) -> int:
        return len(self.words) * FRAGMENT_OUTPUTS

    @property
    def inputs(self) -> int:
        return self.words.shape[1] // 2

    @property
    def kind(self) -> str:
        if self.scales.dtype == torch.uint8:
            return "mxfp4"
        return "symmetric" if self.scales.shape[2] == 1 else "asymmetric"

    def rows(self, start: int, stop: int) -> "Packed":
        own = slice(start // FRAGMENT_OUTPUTS, stop // FRAGMENT_OUTPUTS)
        return replace(self, words=self.words[own], scales=self.scales[own])

    def kernel_scales(self) -> Tensor:
        """Returns the scales in 4-byte elements, since Triton prefetches nothing narrower."""
        flat = self.scales.flatten(1)
        return flat if flat.dtype == torch.float32 else flat.view(torch.int32)


def code_offset(dtype: torch.dtype) -> int:
    """Returns the 16-bit float whose last four bits count in ones. A code is written into them."""
    return 128 if dtype == torch.bfloat16 else 1024


def code_bits(weight: Packed, dtype: torch.dtype) -> int:
    """Returns the word that `_as_floats` needs. As a constant it would compile to slower code."""
    if weight.kind == "mxfp4":
        return 0x81C081C0 - 2**32  # the places of a sign and three more bits in a bf16, twice
    return 0x43004300 if dtype == torch.bfloat16 else 0x64006400  # `code_offset`, twice


def nibbles(packed: Tensor) -> Tensor:
    """Returns uint8 codes from the last dimension of an integer tensor, the lowest bits first."""
    pairs = packed.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def nibble_pairs(codes: Tensor) -> Tensor:
    """Undoes `nibbles`, and returns bytes."""
    return codes[..., ::2] | codes[..., 1::2] << 4


def pack_codes(codes: Tensor) -> Tensor:
    """Returns the words for uint8 codes [outputs, inputs]."""
    fragments = codes.view(-1, 8, 2, codes.shape[1] // FRAGMENT_INPUTS, 2, 4, 4, 2)
    ordered = fragments.permute(0, 3, 1, 6, 2, 4, 7, 5)  # from r h . b i c e to . r c h b e i
    return nibble_pairs(ordered.flatten(1)).view(torch.int32)


def pack_scales(scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    """Returns `Packed.scales` for scales and zeros [outputs, groups]."""
    if scales.dtype == torch.uint8:
        return (
            scales.view(-1, FRAGMENT_OUTPUTS, scales.shape[1] // 2, 2).transpose(1, 2).contiguous()
        )
    parts = [scales] if zeros is None else [scales, zeros.to(scales) + code_offset(scales.dtype)]
    stacked: Tensor = torch.stack(parts, -1).unflatten(0, (-1, FRAGMENT_OUTPUTS))
    return stacked.permute(0, 2, 3, 1).contiguous()


def widened(weight: Packed, dtype: torch.dtype) -> Tensor:
    """Returns [outputs, inputs], rounded as the kernels round."""
    fragments = nibbles(weight.words).view(len(weight.words), -1, 8, 4, 2, 2, 2, 4)
    codes = fragments.permute(0, 2, 4, 1, 5, 7, 3, 6).reshape(weight.outputs, weight.inputs)

    def spread(values: Tensor) -> Tensor:
        return values.repeat_interleave(weight.group, 1)[:, : weight.inputs]

    if weight.kind == "mxfp4":
        values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=codes.device)
        exponents = weight.scales.transpose(1, 2).reshape(weight.outputs, -1).float() - 127
        return (values[codes.int()] * spread(exponents.exp2())).to(dtype)
    scales, *zeros = weight.scales.permute(2, 0, 3, 1).flatten(1, 2)
    zero = spread(zeros[0] - code_offset(dtype)) if zeros else SYMMETRIC_ZERO
    return (codes.to(dtype) - zero) * spread(scales)


@triton.jit
def _halves(words):
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))


@triton.jit
def _as_floats(words, i: tl.constexpr, code_bits, KIND: tl.constexpr):
    """Returns nibbles i and i + 4 of each word as two 16-bit floats."""
    if KIND == "mxfp4":
        # The product holds each code twice. One copy gives the sign, and the other the rest.
        codes = (words >> 8 * (i // 2)) & (0x000F000F << 4 * (i % 2))
        return codes * (0x1040 >> 4 * (i % 2)) & code_bits
    else:
        return (words >> 4 * i) & 0x000F000F | code_bits


@triton.jit
def _spread(values, DEPTH: tl.constexpr):
    """From [fragments, groups, r, h] to a tile's [outputs, inputs]."""
    outputs: tl.constexpr = values.shape[0] * 16
    groups: tl.constexpr = values.shape[1]
    each = values.permute(0, 3, 2, 1).reshape(outputs, groups, 1)
    return each.broadcast_to(outputs, groups, DEPTH // groups).reshape(outputs, DEPTH)


@triton.jit
def _fma(a, b, c):
    """Left to itself, LLVM pairs 16-bit values across registers, and then has to shuffle them."""
    if INTERPRETED or a.dtype == tl.float32:
        return a * b + c
    elif a.dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(
            "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.bfloat16, True, 2
        )
    else:
        return tl.inline_asm_elementwise(
            "fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.float16, True, 2
        )


@triton.jit
def _bf16_as_fp32(bits):
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def widen(words, scales, code_bits, dtype: tl.constexpr, KIND: tl.constexpr):
    """Returns a tile [outputs, inputs] from a part of a `Packed` weight.

    `words` is [1, inputs / 64 * outputs / 16, 128], and `scales` has rows of `kernel_scales`.
    Within a fragment, the tile's row 8 h + r is output 2 r + h. MXFP4 weights in bf16 come out too
    small by MXFP4_CORRECTION.
    """
    N: tl.constexpr = scales.shape[0]
    DEPTH: tl.constexpr = words.shape[1] // N * 64
    even = tl.join(_as_floats(words, 0, code_bits, KIND), _as_floats(words, 2, code_bits, KIND))
    odd = tl.join(_as_floats(words, 1, code_bits, KIND), _as_floats(words, 3, code_bits, KIND))
    bits = _halves(tl.join(even, odd)).reshape(DEPTH // 64, N, 8, 4, 2, 2, 4, 2)
    bits = bits.permute(1, 4, 2, 0, 5, 6, 3, 7).reshape(N * 16, DEPTH)
    nothing = tl.zeros(bits.shape, dtype)
    if KIND == "mxfp4":
        exponents = (tl.join(scales << 7, scales >> 1) & 0x7F807F80) + _SCALE_SHIFT
        powers = _halves(exponents).reshape(N, DEPTH // 64, 8, 2, 2).permute(0, 1, 3, 2, 4)
        powers = _spread(powers.reshape(N, DEPTH // 32, 8, 2), DEPTH)
        if dtype == tl.bfloat16:
            tile = _fma(bits.to(dtype, bitcast=True), powers.to(dtype, bitcast=True), nothing)
        else:
            tile = (_bf16_as_fp32(bits) * _bf16_as_fp32(powers) * MXFP4_CORRECTION).to(dtype)
    else:
        if dtype == tl.float32:
            codes = bits.to(tl.float16, bitcast=True).to(dtype)
        else:
            codes, scales = bits.to(dtype, bitcast=True), _halves(scales).to(dtype, bitcast=True)
        GROUPS: tl.constexpr = scales.numel // N // (16 if KIND == "symmetric" else 32)
        if KIND == "symmetric":
            scale = scales.reshape(N, GROUPS, 8, 2)
            zero = tl.full(bits.shape, 136.0 if dtype == tl.bfloat16 else 1032.0, dtype)
        else:
            scale, zero = scales.reshape(N, GROUPS, 2, 8, 2).permute(0, 1, 3, 4, 2).split()
            zero = _spread(zero, DEPTH)
        centered = _fma(zero, tl.full(bits.shape, -1.0, dtype), codes)
        tile = _fma(centered, _spread(scale, DEPTH), nothing)
    return tile
