"""Draws a model's weights at random, under the names and in the format of a checkpoint.

    python jobs/benchmark/random_weights.py SHAPE

That writes them into the folder, so that every engine loads the same ones. A folder without them
gets them drawn in memory by run_batchspec.py.
"""

import argparse
import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import torch
from measuring import RANDOM_WEIGHTS, has_weights
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from batchspec.core.checkpoint import Checkpoint
from batchspec.device.choice import choose_device
from batchspec.layers.linear.layouts import COMPRESSED_TENSORS, MXFP4
from batchspec.layers.linear.stored import Scheme
from batchspec.layers.moe import unstack_experts
from batchspec.models.config import read_spec

Tensors = Iterator[tuple[str, Tensor]]
_PACKED = ("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight", "in_proj_qkvz.weight")
_MXFP4_SCALE = 127 - 12  # The largest code, 6, is then about RANDOM_WEIGHTS.


def random_tensors(model: Path, device: torch.device, prefix: str = "") -> Tensors:
    torch.manual_seed(0)  # Otherwise no two processes would have the same output digest.
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(model).get_text_config()
        outline = AutoModelForCausalLM.from_config(config)
    stored = read_spec(Checkpoint.find(str(model))).w4a16
    layout = stored.scheme.layout if stored else None
    if layout not in (None, COMPRESSED_TENSORS, MXFP4):
        raise SystemExit("random 4-bit weights need compressed-tensors' config, or gpt-oss's")
    shapes = ((name, t) for name, t in outline.named_parameters() if name.startswith(prefix))
    for name, tensor in unstack_experts(shapes) if layout is COMPRESSED_TENSORS else shapes:
        if layout is MXFP4 and name.endswith("_proj"):
            yield from _mxfp4(name, *tensor.shape, device)
        elif layout is COMPRESSED_TENSORS and name.endswith(_PACKED):
            yield from _int4(name.removesuffix(".weight"), *tensor.shape, stored.scheme, device)
        elif config.model_type == "gpt_oss" and name.endswith("bias"):
            # Random biases would outweigh the tokens, and so send them all to the same experts.
            yield name, torch.zeros(tensor.shape, device=device)
        else:
            values = torch.empty(tensor.shape, device=device)
            yield name, values.uniform_(-RANDOM_WEIGHTS, RANDOM_WEIGHTS)
    for name, tensor in outline.named_buffers():
        if name.startswith(prefix) and name.endswith(".layer_scalar"):  # Gemma 4 stores these.
            yield name, torch.ones(tensor.shape, device=device)


def _mxfp4(name: str, experts: int, inputs: int, outputs: int, device: torch.device) -> Tensors:
    groups, kind = (experts, outputs, inputs // 32), {"dtype": torch.uint8, "device": device}
    yield f"{name}_blocks", torch.randint(256, (*groups, 16), **kind)
    yield f"{name}_scales", torch.full(groups, _MXFP4_SCALE, **kind)


def _int4(module: str, outputs: int, inputs: int, scheme: Scheme, device: torch.device) -> Tensors:
    groups = -(-inputs // (scheme.group or inputs))
    for role in ["codes", *["zeros"] * (not scheme.symmetric)]:
        part = scheme.layout[role]
        rows, words = part.shape(outputs, inputs, groups)
        nibbles = torch.randint(256, (rows, 4 * words), dtype=torch.uint8, device=device)
        yield f"{module}.{part.suffix}", nibbles.view(torch.int32)
    # Scales of both signs keep the weights' mean at zero, although that of the codes is not.
    scales = torch.empty(outputs, groups, device=device).uniform_(-1, 1) * RANDOM_WEIGHTS / 8
    yield f"{module}.weight_scale", scales
    yield f"{module}.weight_shape", torch.tensor([outputs, inputs])


def write(model: Path, device: torch.device) -> None:
    """Each layer gets its own file, so that the host holds one at a time."""
    files = {}
    layers = groupby(random_tensors(model, device), lambda item: item[0].split(".")[:3])
    for number, (_, tensors) in enumerate(layers):
        part = {n: (t.bfloat16() if t.is_floating_point() else t).cpu() for n, t in tensors}
        save_file(part, model / (file := f"model-{number:05}.safetensors"), {"format": "pt"})
        files |= dict.fromkeys(part, file)
    index = {"metadata": {}, "weight_map": files}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", type=Path, help="a folder with a config.json and no weights")
    if has_weights(shape := parser.parse_args().shape):
        parser.error(f"{shape} has weights already")
    write(shape, choose_device("auto"))


if __name__ == "__main__":
    main()
