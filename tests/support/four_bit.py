"""Random 4-bit weights, beside the values that they stand for."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from batchspec import Engine, Sampling
from batchspec_kernels.gemm.packed import Packed, pack_codes, pack_scales
from greedy import edit_config

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
GPT_OSS = {
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "intermediate_size": 64,
    "sliding_window": 20,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 150000.0,
        "factor": 4.0,
        "truncate": False,
        "original_max_position_embeddings": 64,
    },
}


def random_packed(kind, outputs, inputs, group, dtype):
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
    shape, of_input = (outputs, -(-inputs // group)), torch.arange(inputs) // group
    zeros = torch.randint(16, shape, dtype=torch.uint8) if kind == "asymmetric" else None
    if kind == "mxfp4":
        scales = torch.randint(119, 123, shape, dtype=torch.uint8)
        values = torch.tensor(E2M1)[codes.long()] * 2.0 ** (scales[:, of_input] - 127.0)
    else:
        scales = torch.empty(shape).uniform_(-0.01, 0.01).to(dtype)
        values = (codes.float() - (8 if zeros is None else zeros[:, of_input])) * scales[
            :, of_input
        ]
    return Packed(pack_codes(codes), pack_scales(scales, zeros), group), values.to(dtype)


def compressed_config(**weights):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    }


def compress(source, folder, chosen):
    """Rounds the chosen matrices of `source` in place, and writes them to `folder` in 4 bits."""
    tensors, packed = load_file(source / "model.safetensors"), {}
    for name, weight in tensors.items():
        if weight.ndim != 2 or not chosen(name):
            packed[name] = weight
            continue
        groups = weight.unflatten(1, (-1, 32))
        scales = groups.abs().amax(2, keepdim=True) / 7
        codes = (groups / scales).round()
        tensors[name] = (codes * scales).flatten(1)
        shifted = (codes.long() + 8).view(len(weight), -1, 8) << 4 * torch.arange(8)
        packed |= {f"{name}_packed": shifted.sum(2).int(), f"{name}_scale": scales[:, :, 0].clone()}
    shutil.copytree(source, folder)
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    save_file(packed, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config=compressed_config())
    return folder


def assert_batch_and_drafts_change_nothing(folder):
    """On a GPU this runs the tuned tiles in bf16, under graphs."""
    prompts = [[row + 3] * (1 + 7 * row) for row in range(24)]
    options = {"dtype": "bfloat16", "kv_cache_tokens": 8192}
    sampling = Sampling(max_tokens=30, ignore_eos=True)
    alone = Engine(folder, drafter="none", max_requests=1, **options).generate(prompts, sampling)
    drafts = {"drafter": "model", "draft_model": folder, "draft_tokens": 3}
    drafted = Engine(folder, max_requests=24, **drafts, **options).generate(prompts, sampling)
    assert [c.token_ids for c in drafted] == [c.token_ids for c in alone]
    assert all(c.num_accepted_draft_tokens for c in drafted)
