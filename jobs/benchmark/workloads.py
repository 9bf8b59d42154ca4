"""The benchmark's workloads as token ids, so that both engines get exactly the same requests.

    python jobs/benchmark/workloads.py FOLDER [--tokenizer NAME --gsm8k FILE --spec-bench FILE]

Without the options it writes only what needs no real weights: the model shapes, and the workloads
of random tokens.
"""

import argparse
import json
import random
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

_QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "vocab_size": 151936,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000,
    "max_position_embeddings": 40960,
}
_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")
_EXPERTS = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_SHAPES = {
    "qwen3-8b": ((36, 4096, 32, 12288), {}),
    "qwen3-0.6b": ((28, 1024, 16, 3072), {"tie_word_embeddings": True}),
    "qwen3-30b-a3b": ((48, 2048, 32, 6144), _EXPERTS),
    "dense-70b": ((80, 8192, 64, 28672), {}),  # Llama 3 70B's layers
    "qwen3-235b-a22b": ((94, 4096, 64, 12288), _EXPERTS | {"moe_intermediate_size": 1536}),
}
_GEMMA3_4B = {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "dtype": "bfloat16",
    "vocab_size": 262208,
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_hidden_layers": 34,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 1024,
    "max_position_embeddings": 131072,
}
_GEMMA4_26B = _GEMMA3_4B | {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_hidden_layers": 30,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "max_position_embeddings": 262144,
    "global_head_dim": 512,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "final_logit_softcapping": 30.0,
    "hidden_size_per_layer_input": 0,
}
_QWEN3_5 = {
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 262144,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "attn_output_gate": True,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
_QWEN3_5_SIZES = ("num_hidden_layers", "hidden_size", "num_key_value_heads")
_QWEN3_5_SHAPES = {
    "qwen3.5-9b": ((32, 4096, 4), {"intermediate_size": 12288}),
    "qwen3.5-35b-a3b": (
        (40, 2048, 2),
        {
            "num_experts": 256,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
        },
    ),
}
_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head", "re:.*mlp.gate$"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {
                "type": "int",
                "num_bits": 4,
                "symmetric": True,
                "strategy": "group",
                "group_size": 128,
            },
        }
    },
}
_GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "dtype": "bfloat16",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "swiglu_limit": 7.0,
    "max_position_embeddings": 131072,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
}
_FORMS = (
    "a step-by-step tutorial",
    "a list of questions and answers",
    "a lesson for children",
    "a formal report",
)

# More steps than 256 tokens can hold, so that every row has the length of an unconstrained one.
_STEP = {
    "type": "object",
    "properties": {"explanation": {"type": "string"}, "result": {"type": "number"}},
    "required": ["explanation", "result"],
    "additionalProperties": False,
}
_SCHEMA = {
    "type": "object",
    "properties": {"steps": {"type": "array", "items": _STEP, "minItems": 40}},
    "required": ["steps"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Workload:
    name: str
    sampling: dict[str, Any]  # under the names that both engines use; json_schema is ours alone
    prompts: list[list[int]]
    max_tokens: list[int]

    @classmethod
    def read(cls, path: Path) -> "Workload":
        return cls(**json.loads(path.read_text()))

    @property
    def shares_prefixes(self) -> bool:
        """Tells whether prompts have so much in common that a limit for separate ones misleads."""
        return len({tuple(prompt[:1024]) for prompt in self.prompts}) <= len(self.prompts) / 2

    def warm_up(self) -> "Workload":
        """As many requests, but so short that no cache or drafter learns the real ones."""
        length, caps = 64, [8] * len(self.prompts)
        if self.shares_prefixes:  # Steps that share a prefix have their own kernels and graphs.
            length, caps = 512, [8 + 32 * i // len(caps) for i in range(len(caps))]
        prompts = [prompt[:length][::-1] for prompt in self.prompts]
        return Workload(self.name, self.sampling, prompts, caps)


def qwen3_5_config(text: dict[str, Any]) -> dict[str, Any]:
    """Returns the published layout of a config, which has a vision half, for these text sizes."""
    kind, name = ("qwen3_5_moe", "Qwen3_5Moe") if "num_experts" in text else ("qwen3_5", "Qwen3_5")
    vision = {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": []}
    return {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": kind,
        "tie_word_embeddings": False,
        "text_config": _QWEN3_5 | text | {"model_type": f"{kind}_text"},
        "vision_config": vision | {"model_type": kind},
    }


def random_workloads() -> Iterator[Workload]:
    for name, count, lengths, caps, sampling in [
        ("mixed", 256, (100, 1024), (100, 1024), {"temperature": 0.6}),
        ("wide", 1024, (256, 256), (256, 256), {"temperature": 0.7, "top_p": 0.95}),
        ("narrow", 16, (256, 256), (512, 512), {"temperature": 0.0}),
        ("crowd", 2048, (64, 64), (64, 64), {"temperature": 0.7}),
        ("longdoc", 24, (16000, 16000), (64, 64), {"temperature": 0.7}),
        ("deep", 2, (32512, 32512), (256, 256), {"temperature": 0.7}),
    ]:
        draw = random.Random(0).randint
        prompts = [[draw(0, 10000) for _ in range(draw(*lengths))] for _ in range(count)]
        max_tokens = [draw(*caps) for _ in prompts]
        yield Workload(name, sampling | {"ignore_eos": True}, prompts, max_tokens)


def sharing_workloads() -> Iterator[Workload]:
    """Their requests share long prefixes: a judge's rubric, and the prompt of many samples."""
    rng, sampling = random.Random(0), {"temperature": 0.7, "ignore_eos": True}

    def tokens(count: int) -> list[int]:
        return rng.choices(range(10000), k=count)

    rubric = tokens(2000)
    judged = [rubric + tokens(rng.randint(100, 400)) for _ in range(1024)]
    yield Workload("judge", sampling, judged, [96] * len(judged))
    sampled = [prompt for _ in range(24) for prompt in [tokens(4096)] * 16]
    yield Workload("samples", sampling, sampled, [256] * len(sampled))


def text_workloads(tokenizer_name: str, gsm8k: Path, spec_bench: Path) -> Iterator[Workload]:
    import pyarrow.parquet as pq
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    questions = pq.read_table(gsm8k)["question"].to_pylist()
    rows = pq.read_table(spec_bench).to_pylist()
    documents = [
        row["prompt"].removeprefix("Summarize: ")
        for row in rows
        if row["category"] in ("summarization", "rag")
    ]
    rewrites = [f"Rewrite the document as {f}.\n\n{text}" for f in _FORMS for text in documents]
    for name, texts, cap, sampling in [
        ("math", questions, 512, {"temperature": 0.7}),
        ("rephrase", rewrites, 1024, {"temperature": 0.8}),
        ("long", questions[:96], 3072, {"temperature": 0.9, "ignore_eos": True}),
        ("reason", questions[:160], 6144, {"temperature": 0.9, "ignore_eos": True}),
        ("json", questions[:1024], 256, {"temperature": 0.7, "json_schema": _SCHEMA}),
        ("json-free", questions[:1024], 256, {"temperature": 0.7, "ignore_eos": True}),
        ("short", questions[:64], 96, {"temperature": 0.7}),  # for a CPU
        # So hot that next to no draft is right.
        ("noise", questions[:256], 256, {"temperature": 2.0, "ignore_eos": True}),
    ]:
        chats = [[{"role": "user", "content": text}] for text in texts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        yield Workload(name, sampling, prompts, [cap] * len(prompts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", help="a Hub name or a folder, with a chat template")
    parser.add_argument("--gsm8k", type=Path, help="Parquet with the column question")
    parser.add_argument("--spec-bench", type=Path, help="Parquet with prompt and category")
    args = parser.parse_args()
    texts = (args.tokenizer, args.gsm8k, args.spec_bench)
    if any(texts) and not all(texts):
        parser.error("the text workloads need --tokenizer, --gsm8k and --spec-bench")
    configs = {
        name: _QWEN3 | dict(zip(_SIZES, sizes, strict=True)) | others
        for name, (sizes, others) in _SHAPES.items()
    }
    for name, (sizes, others) in _QWEN3_5_SHAPES.items():
        configs[name] = qwen3_5_config(dict(zip(_QWEN3_5_SIZES, sizes, strict=True)) | others)
    for name in ("qwen3-8b", "qwen3-30b-a3b"):
        configs[f"{name}-int4"] = configs[name] | {"quantization_config": _INT4}
    for name, layers, experts in [("gpt-oss-20b", 24, 32), ("gpt-oss-120b", 36, 128)]:
        configs[name] = _GPT_OSS | {"num_hidden_layers": layers, "num_local_experts": experts}
    configs |= {"gemma3-4b": _GEMMA3_4B, "gemma4-26b-a4b": _GEMMA4_26B}
    for name, config in configs.items():
        (args.folder / name).mkdir(parents=True, exist_ok=True)
        (args.folder / name / "config.json").write_text(json.dumps(config, indent=1))
    from_text = text_workloads(*texts) if all(texts) else ()
    for workload in [*random_workloads(), *sharing_workloads(), *from_text]:
        (args.folder / f"{workload.name}.json").write_text(json.dumps(asdict(workload)))


if __name__ == "__main__":
    main()
