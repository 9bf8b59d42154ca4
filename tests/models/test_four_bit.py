"""Checkpoints in 4 bits. quantized/README.md says which tool wrote each of that folder's."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from batchspec import BatchspecError, Engine, Sampling
from batchspec.core.checkpoint import Checkpoint
from batchspec.layers.linear.w4a16 import W4A16Linear
from batchspec.models import quantization
from batchspec.models.config import read_spec
from batchspec.models.load import load_model
from four_bit import assert_batch_and_drafts_change_nothing, compress, compressed_config
from greedy import SMALL, assert_greedy_equals_transformers, edit_config
from hybrids import make_hybrid, make_mtp, save_hybrid
from tiny_models import DEVICE, save_model

QUANTIZED = Path(__file__).with_name("quantized")
DIGESTS = json.loads((QUANTIZED / "dequantized.json").read_text())
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


def load(folder, dtype=torch.float16):
    checkpoint = Checkpoint.find(str(folder))
    return load_model(read_spec(checkpoint), checkpoint, dtype, torch.device(DEVICE), True)


def linears(model):
    (layer,) = model.layers
    return layer.mixer.in_proj, layer.mixer.out_proj, layer.mlp.gate_up, layer.mlp.down


def digest(model):
    """A layer's product with the identity is its weight, as the kernels see it."""
    weights = [
        linear(torch.eye(linear.inputs, dtype=model.dtype, device=DEVICE)).T.flatten()
        for linear in linears(model)
    ]
    return hashlib.sha256(torch.cat(weights).cpu().numpy().tobytes()).hexdigest()


def edited(tmp_path, name, change):
    folder = shutil.copytree(QUANTIZED / name, tmp_path / name)
    change(tensors := load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", DIGESTS)
def test_the_weights_equal_their_librarys_and_stay_in_4_bits(name):
    model = load(QUANTIZED / name)
    assert digest(model) == DIGESTS[name]
    assert all(2 * each.weight.nbytes == each.inputs * each.outputs for each in linears(model))


def test_gptq_v2_stores_its_zeros_as_they_are(tmp_path):
    def convert(tensors):
        tensors.update({n: t + 0x11111111 for n, t in tensors.items() if n.endswith("qzeros")})

    folder = edited(tmp_path, "gptq_act_order", convert)
    settings = {"group_size": 32, "sym": False, "desc_act": True, "checkpoint_format": "gptq_v2"}
    edit_config(folder, quantization_config=GPTQ | settings)
    assert digest(load(folder)) == DIGESTS["gptq_act_order"]


def test_autogptqs_biases_of_zeros_are_accepted_and_others_are_not(tmp_path):
    name = "model.layers.0.self_attn.o_proj.bias"
    zeros = edited(tmp_path / "a", "gptq", lambda tensors: tensors.update({name: torch.zeros(64)}))
    assert digest(load(zeros)) == DIGESTS["gptq"]
    with pytest.raises(BatchspecError, match=f"does not explain: {name}"):
        load(edited(tmp_path / "b", "gptq", lambda t: t.update({name: torch.ones(64)})))


@pytest.mark.parametrize("in_config", [True, False])
def test_modelopts_fp8_loads_with_its_settings_in_either_file(monkeypatch, tmp_path, in_config):
    if DEVICE == "cpu":
        monkeypatch.setattr(quantization, "is_hopper", lambda device: True)
    folder = shutil.copytree(QUANTIZED / "modelopt", tmp_path / "model")
    if in_config:
        (folder / "hf_quant_config.json").unlink()
    else:
        edit_config(folder, remove=["quantization_config"])
    tensors, name = load_file(folder / "model.safetensors"), "model.layers.0.mlp.down_proj.weight"
    down = load(folder).layers[0].mlp.down
    expected = tensors[name].float() * tensors[f"{name}_scale"]
    assert torch.equal((down.weight.float() * down.scales.T).cpu(), expected)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen2", {"intermediate_size": 128}), ("qwen3_moe", EXPERTS)],
)
def test_greedy_output_equals_transformers(tmp_path, family, settings):
    """The routers and the LM head are in 4 bits too, and one layer's attention is not."""
    source = save_model(tmp_path / "source", family, **settings)
    skipped = ("model.embed_tokens", "model.layers.1.self_attn")
    folder = compress(source, tmp_path / "packed", lambda name: not name.startswith(skipped))
    assert_greedy_equals_transformers(source, folder)


def test_a_hybrid_and_its_mtp_head(tmp_path):
    sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    model = make_hybrid("qwen3_5_moe_text", **sizes)
    source = save_hybrid(tmp_path / "source", model, make_mtp(model))
    folder = compress(source, tmp_path / "packed", lambda name: "embed_tokens" not in name)
    sampling = Sampling(temperature=0, max_tokens=12, ignore_eos=True)
    wide, packed = (
        Engine(each, drafter="mtp", draft_tokens=2, **SMALL).generate([[7] * 20], sampling)[0]
        for each in (source, folder)
    )
    assert packed.token_ids == wide.token_ids
    assert isinstance(load(folder, torch.float32).layers[0].mixer.in_proj, W4A16Linear)


@pytest.mark.gpu
def test_the_batch_and_drafts_change_no_token_in_bf16(tmp_path):
    source = save_model(tmp_path / "source", "qwen3_moe", hidden_size=4096, **EXPERTS)
    folder = compress(source, tmp_path / "packed", lambda name: "_proj" in name)
    assert_batch_and_drafts_change_nothing(folder)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (compressed_config(group_size=16), "group_size=16"),
        (compressed_config(num_bits=8), "num_bits=8"),
        (compressed_config(strategy="tensor"), "strategy='tensor'"),
        (compressed_config() | {"format": "marlin-24"}, "format='marlin-24'"),
        (GPTQ | {"bits": 3}, "bits=3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        (GPTQ | {"dynamic": {"+:.*down.*": {"bits": 8}}}, "dynamic="),
        ({"quant_method": "awq", "version": "gemv"}, "version='gemv'"),
        ({"quant_method": "mxfp4"}, "outside gpt-oss"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
    ],
)
def test_a_config_that_cannot_run_is_refused_before_any_weight_is_read(tmp_path, config, named):
    shutil.copy(QUANTIZED / "gptq/config.json", tmp_path)
    edit_config(tmp_path, quantization_config=config)
    with pytest.raises(BatchspecError, match=named):
        read_spec(Checkpoint.find(str(tmp_path)))


@pytest.mark.parametrize(
    ("name", "tensor", "change", "named"),
    [
        ("gptq", "qzeros", lambda zeros: zeros + 1, "qzeros is not symmetric"),
        ("gptq", "qweight", lambda words: words.T.contiguous(), "qweight has shape"),
        ("gptq", "qweight", lambda words: words.float(), "qweight is torch.float32"),
        ("gptq_act_order", "g_idx", lambda groups: groups.roll(1), "must be the same"),
        ("gptq_act_order", "g_idx", lambda groups: groups * 2, "does not form groups of 32"),
        ("gptq_act_order", "g_idx", None, "lacks 1 tensors"),
        ("awq", "qweight", None, "q_proj is in 4 bits and .*k_proj is not"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(tmp_path, name, tensor, change, named):
    def apply(tensors):
        old = tensors.pop(key := f"model.layers.0.self_attn.k_proj.{tensor}")
        tensors.update({key: change(old)} if change else {})

    with pytest.raises(BatchspecError, match=named):
        load(edited(tmp_path, name, apply))


def test_what_the_kernels_cannot_run_is_refused_by_name(tmp_path):
    source = save_model(tmp_path / "source", "qwen3_moe", **EXPERTS | {"moe_intermediate_size": 32})
    folder = compress(source, tmp_path / "packed", lambda name: "_proj" in name)
    with pytest.raises(BatchspecError, match=r"64 inputs, but \S+down_proj has 64 and 32"):
        load(folder)
    with pytest.raises(BatchspecError, match="quantization=fp8 does not apply"):
        Engine(folder, quantization="fp8", **SMALL)
    edit_config(folder, quantization_config=compressed_config(actorder="group"))
    with pytest.raises(BatchspecError, match=r"act-order .* in experts"):
        load(folder)
