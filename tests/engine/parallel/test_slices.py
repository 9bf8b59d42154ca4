"""All ranks' slices in one process, where a gather is a concatenation."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from batchspec import BatchspecError, Engine
from batchspec.cache.store import scratch_cache
from batchspec.core.checkpoint import Checkpoint
from batchspec.core.options import ModelOptions
from batchspec.engine.parallel.transport import disagreeing_ranks
from batchspec.layers.batch import Batch
from batchspec.layers.split import Split
from batchspec.models import load, quantization
from batchspec.models.config import read_spec
from batchspec.models.protocol import forward
from four_bit import GPT_OSS, compress
from fp8_checkpoints import publish
from gemma4 import SPARSE, make_gemma4
from hybrids import make_hybrid, save_hybrid
from tiny_models import DEVICE, make_model, save_model

DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
QUANTIZED = Path(__file__).parents[2] / "models" / "quantized"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
WIDE = {"hidden_size": 256, "intermediate_size": 384, "initializer_range": 0.03}
MODELS = {
    "llama": lambda: make_model(attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
    "qwen3_moe": lambda: make_model("qwen3_moe", **EXPERTS),
    "gemma4": lambda: make_gemma4(**SPARSE),
    "gpt_oss": lambda: make_model("gpt_oss", **GPT_OSS),
    "qwen3_5_moe": lambda: make_hybrid("qwen3_5_moe_text"),
    "qwen3_next": lambda: make_hybrid("qwen3_next"),
}


class ThreadSplit(Split):
    def __init__(self, rank, board, barrier):
        super().__init__(rank, len(board))
        self._board, self._barrier = board, barrier

    def all_gather(self, x):
        self._board[self.rank] = x
        self._barrier.wait()
        stacked = torch.stack(self._board)
        self._barrier.wait()
        return stacked

    def broadcast(self, x):
        return x.copy_(self.all_gather(x)[0])


def slices(folder, size, dtype=DTYPE, whole_kv_layers=(), **options):
    checkpoint = Checkpoint.find(str(folder))
    spec = quantization.with_precision(read_spec(checkpoint), ModelOptions(name="m", **options))
    spec = replace(spec, whole_kv_layers=frozenset(whole_kv_layers))
    board, barrier = [None] * size, threading.Barrier(size, timeout=120)
    splits = [ThreadSplit(rank, board, barrier) for rank in range(size)]
    return [load.load_model(spec, checkpoint, dtype, torch.device(DEVICE), True, s) for s in splits]


def together(work, models):
    with ThreadPoolExecutor(len(models)) as pool:
        return list(pool.map(work, models))


def logits(models):
    def states(model):
        tokens, lengths = torch.arange(48, device=DEVICE) * 5 % 31, [37, 11]
        batch = Batch.of_texts(tokens, tokens.new_tensor(lengths))
        with torch.inference_mode():
            return forward(model, batch, scratch_cache(model.states, 2, 3, model.device))

    return models[0].logits(together(states, models)[0])


def assert_splits_alike(folder, sizes, **options):
    (whole,) = slices(folder, 1, **options)
    expected = logits([whole])
    for size in sizes:
        models = slices(folder, size, **options)
        assert models[1].weight_bytes < 1.3 * whole.weight_bytes / size
        # On a CPU the order of a sum follows the matrix's shape.
        tolerance = 0 if DEVICE == "cuda" else 2e-4
        torch.testing.assert_close(logits(models), expected, atol=tolerance, rtol=tolerance)


@pytest.fixture(autouse=True)
def any_card(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(quantization, "is_hopper", lambda device: True)


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_layer(tmp_path, name):
    sizes = (
        [2] if name.startswith(("qwen3_5", "qwen3_next")) else [2, 4]
    )  # With 4, KV heads repeat.
    assert_splits_alike(save_hybrid(tmp_path, MODELS[name]()), sizes)


@pytest.mark.parametrize("form", [None, "block", "tensor", "channel"])
def test_fp8(tmp_path, form):
    """Slices of 192 rows cut through the blocks of scales."""
    model = make_model("qwen3_moe", **WIDE | EXPERTS, mlp_only_layers=[0])
    folder = save_hybrid(tmp_path, model)
    options = {} if form else {"quantization": "fp8"}
    assert_splits_alike(publish(folder, form) if form else folder, [2], **options)


@pytest.mark.parametrize("name", ["awq", "gptq", "gptq_act_order", "compressed_tensors"])
def test_4_bits_from_each_library(name):
    assert_splits_alike(QUANTIZED / name, [2])


def test_experts_and_recurrent_layers_in_4_bits(tmp_path):
    sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    source = save_hybrid(tmp_path / "source", make_hybrid("qwen3_5_moe_text", **sizes))
    chosen = ("_proj.weight", "_qkv.weight", "_z.weight")
    assert_splits_alike(compress(source, tmp_path / "packed", lambda n: n.endswith(chosen)), [2])


def test_a_layer_whose_kv_a_drafter_reads_stays_whole(tiny):
    models = slices(tiny, 2, whole_kv_layers=[1])
    assert [state.kv_heads for state in models[0].states] == [1, 2]
    torch.testing.assert_close(logits(models), logits(slices(tiny, 1)), atol=2e-4, rtol=2e-4)


def test_the_start_up_check_names_a_rank_that_computes_otherwise(tiny):
    models = slices(tiny, 4)
    assert together(lambda model: disagreeing_ranks(model, model.split), models)[0] == []
    models[2].norm.weight[5] *= 1.05
    assert together(lambda model: disagreeing_ranks(model, model.split), models)[0] == [2]


def test_a_count_that_cannot_divide_the_model_is_refused_with_those_that_can(tiny, tmp_path):
    with pytest.raises(BatchspecError, match=r"cannot divide .*these counts: 1, 2, 4$"):
        Engine(tiny, gpus=3)
    with pytest.raises(BatchspecError, match=r"engine\.gpus=2 needs the fused path"):
        Engine(save_model(tmp_path, "olmo2"), gpus=2)


def test_a_model_that_does_not_fit_says_which_count_would_do(tmp_path, monkeypatch):
    spec = read_spec(Checkpoint.find(str(save_model(tmp_path, num_hidden_layers=12))))
    needed = load.outline(spec, torch.bfloat16).weight_bytes
    monkeypatch.setattr(load, "free_bytes", lambda device: needed // 2)
    monkeypatch.setattr(load, "is_hopper", lambda device: False)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, needed // 2))
    with pytest.raises(BatchspecError, match=r"Try engine\.gpus=4, a smaller model"):
        load._check_fits(spec, needed, torch.bfloat16, torch.device("cuda"))


REAL = {"hidden_size": 4096, "num_attention_heads": 32, "head_dim": 128, "initializer_range": 0.02}
REAL_WIDTHS = {
    "dense": lambda: make_model(**REAL, num_key_value_heads=8, intermediate_size=14336),
    "sparse": lambda: make_model(
        "qwen3_moe", **REAL | EXPERTS | {"moe_intermediate_size": 1536}, num_key_value_heads=4
    ),
    "hybrid": lambda: make_hybrid(
        **REAL | {"num_attention_heads": 16, "head_dim": 256, "intermediate_size": 12288},
        linear_num_key_heads=16,
        linear_num_value_heads=32,
        num_key_value_heads=4,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "precision"), [*((name, None) for name in REAL_WIDTHS), ("dense", "fp8")]
)
def test_slices_of_real_widths_give_the_whole_models_bits(tmp_path, name, precision):
    folder = save_hybrid(tmp_path, REAL_WIDTHS[name]().bfloat16())
    assert_splits_alike(folder, [2, 4, 8], quantization=precision)
