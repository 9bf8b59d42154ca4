"""Checkpoints in the layouts in which FP8 models are published."""

import torch
from safetensors.torch import load_file, save_file

from greedy import edit_config

QUANTIZED = ("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight", "in_proj_qkvz.weight")
FLOATS = {"type": "float", "num_bits": 8}


def compressed(**weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": FLOATS | weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


# The config; the scales' suffix; the rows and columns that share a scale, None for all.
FORMATS = {
    "block": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "_scale_inv", (128, 128)),
    "tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, "_scale", (None, None)),
    "channel": (compressed(strategy="channel"), "_scale", (1, None)),
    "compressed block": (compressed(block_structure=[128, 128]), "_scale", (128, 128)),
}


def publish(folder, form):
    """Rewrites a checkpoint as FP8 ones are published, with very different scales in a tensor."""
    config, suffix, block = FORMATS[form]
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(QUANTIZED)]:
        weight = tensors[name]
        rows, columns = (size or whole for size, whole in zip(block, weight.shape, strict=True))
        shape = (-(-len(weight) // rows), -(-weight.shape[1] // columns))
        scales = weight.abs().max() / 448 * 2.0 ** torch.randint(0, 5, shape)
        spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        tensors[name] = (weight / spread[: len(weight), : weight.shape[1]]).to(torch.float8_e4m3fn)
        tensors[name + suffix] = scales.squeeze() if form == "tensor" else scales
        if form == "tensor":
            tensors[name.replace("weight", "input_scale")] = torch.tensor(0.5)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config=config)
    return folder
