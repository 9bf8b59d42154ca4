"""On a GPU, a row's bits do not depend on its batch, in any format."""

import pytest
import torch

from batchspec.layers.linear import cublas, layouts
from batchspec.layers.linear.base import LinearSpec
from batchspec.layers.linear.dense import DenseFormat
from batchspec.layers.linear.fp8 import Fp8Format
from batchspec.layers.linear.stored import Scheme
from batchspec.layers.linear.w4a16 import W4A16Format
from batchspec.layers.moe import MoE, MoESpec
from batchspec.layers.norm import ResidualStream
from batchspec_kernels import REFERENCE, TRITON
from batchspec_kernels.gemm.norm import RMSNorm
from batchspec_kernels.gemm.w4a16 import REFERENCE_TILE
from four_bit import random_packed
from harness import new_builder

pytestmark = pytest.mark.gpu
FORMATS = {"dense": DenseFormat(), "fp8": Fp8Format(), "fp8 in blocks": Fp8Format(grouped=True)}
FORMATS |= {
    "int4": W4A16Format(Scheme(layout=layouts.AWQ, group=128, symmetric=True)),
    "int4 with zeros": W4A16Format(Scheme(layout=layouts.AWQ, group=32, symmetric=False)),
    "mxfp4": W4A16Format(Scheme(layout=layouts.MXFP4, group=32, symmetric=True)),
}


def randn(*shape):
    return torch.randn(shape, device="cuda").bfloat16()


def randomize(*layers):
    for layer in layers:
        if packed := getattr(layer, "packed", None):
            sizes = (packed.outputs, packed.inputs, packed.group)
            with torch.device("cuda"):
                drawn, _ = random_packed(packed.kind, *sizes, torch.bfloat16)
            packed.words.copy_(drawn.words)
            packed.scales.copy_(drawn.scales)
            continue
        layer.weight.copy_(randn(*layer.weight.shape) / 32)
        if hasattr(layer, "scales"):
            layer.scales.uniform_(0.5, 2)


@pytest.mark.parametrize("probe_passes", [True, False])
@pytest.mark.parametrize(
    ("outputs", "inputs", "activation"),
    [
        *[(960, 576, "silu"), (4096, 14336, "silu"), (1024, 3072, "gelu_tanh")],
        *[(151936, 1024, "silu"), (259, 64, None)],
    ],
)
def test_a_dense_layer(monkeypatch, outputs, inputs, activation, probe_passes):
    if not probe_passes:
        monkeypatch.setattr(cublas, "is_batch_invariant", lambda x, weight: False)
    build = new_builder()
    randomize(layer := build.linear(LinearSpec({"proj": outputs}, inputs, activation=activation)))
    x = randn(4224, inputs)
    with pytest.raises(AssertionError, match="calibrated"):
        layer(x)
    build.calibrate()
    whole = layer(x)
    for rows in (32, 64, 96, 192, 1152, 2176):
        assert torch.equal(layer(x[3 : 3 + rows].clone()), whole[3 : 3 + rows])
    if activation:
        gated = TRITON.act_and_mul(whole, activation)
        for rows in (32, 96, 448, 2048, 4224):
            assert torch.equal(layer.gated(x[-rows:].clone()), gated[-rows:])


@pytest.mark.parametrize("name", ["fp8", "fp8 in blocks"])
def test_an_fp8_layer(name):
    build = new_builder(linear_format=FORMATS[name])
    randomize(layer := build.linear(LinearSpec({"proj": 4096}, 4096)))
    build.calibrate()
    whole = layer(x := randn(2304, 4096))
    for rows in (32, 96, 256, 512, 1024):
        assert torch.equal(layer(x[-rows:]), whole[-rows:])


@pytest.mark.parametrize(
    ("outputs", "inputs", "activation"), [(4096, 12288, None), (5760, 2880, "silu")]
)
@pytest.mark.parametrize("name", ["int4", "int4 with zeros"])
def test_a_4_bit_layer(caplog, name, outputs, inputs, activation):
    build = new_builder(linear_format=FORMATS[name])
    halves = {"gate": outputs // 2, "up": outputs // 2}
    randomize(layer := build.linear(LinearSpec(halves, inputs, activation=activation)))
    build.calibrate()
    assert "only some tiles" not in caplog.text
    run = layer.gated if activation else layer
    whole = run(x := randn(2304, inputs))
    expected = REFERENCE.w4a16_matmul(x, layer.packed, None, activation, 1, REFERENCE_TILE)
    assert (whole - expected).float().norm() < 0.01 * expected.float().norm()
    for rows in (32, 64, 96, 256, 512, 1024):
        assert torch.equal(run(x[-rows:]), whole[-rows:])


@pytest.mark.parametrize("name", FORMATS)
def test_a_mixture_of_experts(name):
    build = new_builder(linear_format=FORMATS[name])
    spec = MoESpec(experts=16, top_k=4, intermediate=1024, activation="silu", renormalize=True)
    moe, norm = MoE(build, "mlp", 1024, spec), RMSNorm(randn(1024), 1e-6)
    randomize(moe.router, moe.experts.gate_up, moe.experts.down)
    build.calibrate()
    whole = moe(ResidualStream(x := randn(2048, 1024), TRITON), norm, None)
    for tokens in (32, 64, 96, 224, 512):
        assert torch.equal(moe(ResidualStream(x[-tokens:], TRITON), norm, None), whole[-tokens:])
