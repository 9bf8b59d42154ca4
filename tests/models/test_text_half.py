"""Image checkpoints, saved by transformers' own classes under the published names."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from batchspec import BatchspecError, Engine, Sampling
from batchspec.models.config import spec_of
from batchspec.models.decoder import load_decoder
from batchspec_kernels import REFERENCE
from fp8_checkpoints import FORMATS
from gemma4 import SPARSE, with_scalars
from greedy import SMALL
from tiny_models import TINY_CONFIG, make_tokenizer

TEXT = TINY_CONFIG | {"pad_token_id": 0}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
VISION |= {"num_hidden_layers": 1, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
GROWING = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 16.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 16,
    "llama_4_scaling_beta": 0.5,
}
NESTED, OUTER = "model.language_model.", "language_model.model."
STACKED = f"{NESTED}layers.0.mlp.experts."
# Each has its text config's own settings, and the prefix of its decoder's published names.
WRAPPERS = {
    "mistral3": ({"model_type": "ministral3", "rope_parameters": GROWING}, OUTER),
    "qwen3_vl": (MROPE, NESTED),
    "qwen3_vl_moe": (MROPE | EXPERTS, NESTED),
    "qwen2_5_vl": (MROPE, "model."),
    "gemma4": (SPARSE, NESTED),
    "idefics3": ({"model_type": "llama"}, "model.text_model."),
    "llava": ({"model_type": "olmo2"}, OUTER),  # Its decoder runs on the Transformers backend.
}


def make_wrapper(kind, text):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=TEXT | text, vision_config=dict(VISION))
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float(parameter.ndim == 1 and "bias" not in name), 0.2)
    return with_scalars(model).eval()


def load_on_cpu(spec, tensors):
    cpu = torch.device("cpu")
    return load_decoder(spec, tensors.items(), torch.bfloat16, cpu, REFERENCE, False)


@pytest.mark.parametrize("kind", WRAPPERS)
def test_the_text_half_gives_the_whole_models_tokens_and_logprobs(tmp_path, kind):
    text, prefix = WRAPPERS[kind]
    (model := make_wrapper(kind, text)).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    tensors = load_file(file := tmp_path / "model.safetensors")
    assert f"{prefix}layers.0.self_attn.q_proj.weight" in tensors
    if kind == "qwen3_vl_moe":  # The second layer keeps the layout that transformers now saves.
        for name in (f"{prefix}layers.0.mlp.experts.{x}_proj" for x in ("gate_up", "down")):
            tensors[name] = model.get_parameter(name).data.mT.contiguous()
        save_file(tensors, file, {"format": "pt"})
    assert bool(spec_of(model.config, kind).hf_reason) == (kind == "llava")

    prompt, engine = list(range(40, 80)), Engine(tmp_path, **SMALL)
    sampling = Sampling(temperature=0, max_tokens=6, ignore_eos=True)
    (done,) = engine.generate([prompt], sampling, logprobs=True)
    with torch.no_grad():
        logits = model(torch.tensor([prompt + done.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
    best = logits.log_softmax(1).max(1)
    assert done.token_ids == best.indices.tolist()
    assert done.logprobs == pytest.approx(best.values.tolist(), abs=1e-3)


def test_ministral_3_loads_with_its_published_fp8_scales():
    model = make_wrapper("mistral3", WRAPPERS["mistral3"][0])
    model.config.quantization_config = {
        "quant_method": "fp8",
        "activation_scheme": "static",
        "weight_block_size": None,
    }
    tensors = model.state_dict()
    for name in [n for n in tensors if n.startswith(NESTED) and n.endswith("_proj.weight")]:
        tensors[name] = (4 * tensors[name]).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.tensor(0.25)
        tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.5)
    decoder = load_on_cpu(spec_of(model.config, "ministral"), tensors)
    assert decoder.layers[1].mlp.down.scales.unique().tolist() == [0.25]


def stacked_in_fp8(inner):
    """Returns a spec, and tensors whose experts are stacked with block scales, outputs first."""
    sizes = {"hidden_size": 384, "moe_intermediate_size": inner, "num_hidden_layers": 1}
    model = make_wrapper("qwen3_vl_moe", MROPE | EXPERTS | sizes | {"num_experts": 2})
    model.config.quantization_config = FORMATS["block"][0]
    tensors = model.state_dict()
    for name in (f"{STACKED}gate_up_proj", f"{STACKED}down_proj"):
        experts, outputs, inputs = tensors[name].shape
        tensors[f"{name}_scale_inv"] = torch.rand(experts, -(-outputs // 128), -(-inputs // 128))
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
    return spec_of(model.config, "qwen"), tensors


@pytest.mark.parametrize("inputs_first", [True, False])
def test_stacked_fp8_experts_keep_each_blocks_scale(inputs_first):
    spec, tensors = stacked_in_fp8(256)
    stored = {n: t.mT if inputs_first and STACKED in n else t for n, t in tensors.items()}
    experts = load_on_cpu(spec, stored).layers[0].mlp.experts
    for matrix, layer in (("gate_up_proj", experts.gate_up), ("down_proj", experts.down)):
        weight, scales = (tensors[STACKED + matrix + x].flatten(0, 1) for x in ("", "_scale_inv"))
        assert torch.equal(layer.weight.float(), weight.float())
        assert torch.equal(layer.scales.T, scales.repeat_interleave(128, 0))


@pytest.mark.parametrize(
    ("inner", "changes"),
    [
        (208, {}),  # A block spans the gate and the up.
        (128, {f"{STACKED}down_proj_scale_inv": torch.ones(2, 384, 1)}),
        (128, {f"{STACKED}down_proj_weight_scale": torch.ones(())}),
    ],
)
def test_other_scales_of_stacked_experts_are_refused(inner, changes):
    spec, tensors = stacked_in_fp8(inner)
    with pytest.raises(BatchspecError, match="stacked in one tensor must be in FP8"):
        load_on_cpu(spec, tensors | changes)


def test_the_transformers_backend_refuses_a_quantized_text_half():
    text = {"model_type": "olmo2", "quantization_config": {"quant_method": "awq"}}
    with pytest.raises(BatchspecError, match="this one has awq weights"):
        spec_of(AutoConfig.for_model("llava", text_config=text), "llava")


@pytest.mark.parametrize(
    ("kind", "architecture"),
    [
        ("paligemma", "PaliGemmaForConditionalGeneration"),  # It attends to its whole prompt.
        ("qwen3_vl", "Qwen3VLForSequenceClassification"),
    ],
)
def test_a_wrapper_that_does_not_just_write_with_its_decoder_is_refused(kind, architecture):
    with pytest.raises(BatchspecError, match=architecture):
        spec_of(AutoConfig.for_model(kind, architectures=[architecture]), kind)
