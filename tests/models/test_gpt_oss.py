"""gpt-oss against transformers, in bf16's layout and in MXFP4's."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from batchspec import BatchspecError, Engine, Sampling
from batchspec.models.config import spec_of
from batchspec.models.decoder import outline
from four_bit import GPT_OSS, assert_batch_and_drafts_change_nothing
from greedy import SMALL, assert_greedy_equals_transformers, edit_config
from tiny_models import make_model, make_tokenizer

MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """One model twice: as transformers widens it, and with the published tensors."""
    model, stored = make_model("gpt_oss", **GPT_OSS), {}
    for name, parameter in model.named_parameters():
        if name.endswith("_proj_bias"):
            parameter.data.normal_(0, 3)  # Many values reach the activation's limits.
        elif name.endswith("_proj"):
            experts, inputs, outputs = parameter.shape
            shape = (experts, outputs, inputs // 32)
            stored[f"{name}_blocks"] = blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            stored[f"{name}_scales"] = scales = torch.randint(120, 125, shape, dtype=torch.uint8)
            parameter.data.copy_(convert_moe_packed_tensors(blocks, scales))
    wide, packed = (tmp_path_factory.mktemp(name) for name in ("wide", "packed"))
    for folder in (wide, packed):
        model.save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
    others = {n: t for n, t in load_file(wide / "model.safetensors").items() if n[-5:] != "_proj"}
    save_file(others | stored, packed / "model.safetensors", {"format": "pt"})
    edit_config(packed, quantization_config=MXFP4)
    return wide, packed


def test_greedy_output_equals_transformers(folders):
    assert_greedy_equals_transformers(*folders)


def test_mxfp4_and_its_widened_copy_give_the_same_logprobs(folders):
    engines = (Engine(folder, drafter="none", **SMALL) for folder in folders)
    prompt, sampling = [list(range(5, 60))], Sampling(max_tokens=1)
    wide, packed = (e.generate(prompt, sampling, prompt_logprobs=True)[0] for e in engines)
    assert packed.prompt_logprobs[1:] == pytest.approx(wide.prompt_logprobs[1:], abs=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("which", [0, 1], ids=["bf16", "mxfp4"])
def test_the_batch_and_drafts_change_no_token_in_bf16(folders, which):
    assert_batch_and_drafts_change_nothing(folders[which])


def test_the_120b_model_stays_in_4_bits():
    """transformers' defaults are that model's sizes. The published tensors have these bytes."""
    spec = spec_of(AutoConfig.for_model("gpt_oss", quantization_config=MXFP4), "120b")
    assert outline(spec, torch.bfloat16).weight_bytes == 65_248_815_744
    assert spec.context == 131072


def test_a_scale_that_the_kernel_cannot_hold_is_refused(folders, tmp_path):
    tensors = load_file(folders[1] / "model.safetensors")
    tensors["model.layers.1.mlp.experts.down_proj_scales"][2, 5, 0] = 255
    shutil.copytree(folders[1], tmp_path, dirs_exist_ok=True)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(BatchspecError, match=r"experts.2.down_proj.scales has a scale above"):
        Engine(tmp_path, **SMALL)
