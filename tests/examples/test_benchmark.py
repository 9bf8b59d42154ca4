"""The benchmark's arithmetic, and the docs' copy of its results. Nothing here is timed."""

import json
import runpy
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from batchspec.core.options import DrafterOptions, ModelOptions
from batchspec.models.config import spec_of
from batchspec.models.decoder import load_decoder, outline
from batchspec_kernels import REFERENCE
from four_bit import GPT_OSS, compressed_config
from gemma4 import SPARSE, make_gemma4
from tiny_models import make_model

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "jobs/benchmark")


def results():
    lines = (ROOT / "jobs/benchmark/results.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def test_the_docs_show_the_recorded_results():
    report = import_module("report")
    rows = report.beside("vllm", report.compare(results()))
    assert 0 < len(rows) <= 20
    assert report.table(rows) in (ROOT / "docs/benchmarks.md").read_text()


def test_a_learning_job_breaks_even_when_it_has_made_up_for_its_training():
    def part(started, tokens, **training):
        timeline, ended = {"seconds": 10, "tokens": tokens, **training}, started + 10 * len(tokens)
        return {"started": started, "ended": ended, "completion_tokens": 0, "timeline": timeline}

    # It is 15 s behind after 2,500 tokens, and then gains a second with every 200.
    killed, first = part(0, [5, 5], training=[10, 19]), part(100, [1000, 1000])
    second = part(120, [250, 250, 2000, 2000, 2000, 2000], training=[0, 19.5])
    script = runpy.run_path(str(ROOT / "jobs/benchmark/learning/break_even.py"))
    result = script["break_even"](script["latest_run"]([second, killed, first]))
    assert result["tokens_per_s"] == {"before": 100, "during": 25, "after": 200}
    assert result["break_even_tokens"] == 2500 + 15 * 200


def test_appended_results_join_their_gpus_rows_in_the_page(tmp_path):
    report, page = import_module("report"), tmp_path / "page.md"
    ours = results()[0] | {"model": "new", "workload": "other", "plain_limit_tokens_per_s": None}
    cpu = ours | {"gpu": "CPU"}
    page.write_text(f"Before\n\n{report.table(report.compare([cpu]))}\n\n| Another |\n")
    rows = report.compare([results()[0], cpu, ours, ours | {"engine": "vllm"}])
    assert [row.ours for row in rows] == [results()[0], ours, cpu]
    report.replace_table(page, report.table(rows))
    assert page.read_text() == f"Before\n\n{report.table(rows)}\n\n| Another |\n"

    page.write_text("No table\n")
    with pytest.raises(SystemExit, match="it holds 0"):
        report.replace_table(page, report.table(rows))


def test_a_ratio_is_to_the_best_peer_on_the_same_host():
    ours = next(r for r in results() if r["engine"] == "batchspec") | {"output_tokens_per_s": 30}
    peers = [
        ours | {"engine": "vllm", "output_tokens_per_s": rate} | other
        for rate, other in [(10, {}), (20, {"drafter": "ngram"}), (99, {"host": "another"})]
    ]
    (paired,), (alone,) = map(import_module("report").compare, [[ours, *peers], [ours, peers[2]]])
    assert paired.cells()[-2:] == ["vllm with `ngram`: 20", "1.50"]
    assert alone.cells()[-2:] == ["", ""]

    invariant = peers[0] | {"engine": "vllm batch-invariant", "output_tokens_per_s": 5}
    rows = import_module("report").compare([ours, invariant, *peers])
    assert [row.cells()[-1] for row in rows] == ["1.50", "6.00"]


def test_the_table_names_a_lookup_beside_a_head():
    head = next(r for r in results() if r["engine"] == "batchspec") | {"drafter": "eagle"}
    rows = import_module("report").compare([head, head | {"settings": {"suffix": True}}])
    assert [row.cells()[3] for row in rows] == ["`eagle`", "`eagle` and `suffix`"]


def test_random_weights_fill_gemma_4_and_the_limit_counts_its_mlp_and_experts(tmp_path):
    (theirs := make_gemma4(**SPARSE)).config.save_pretrained(tmp_path)
    spec, cpu = spec_of(theirs.config, "gemma"), torch.device("cpu")
    tensors = import_module("random_weights").random_tensors(tmp_path, cpu)
    model = load_decoder(spec, tensors, torch.float32, cpu, REFERENCE, False)
    matrices = sum(p.nbytes for p in theirs.model.layers.parameters() if p.ndim > 1)
    assert import_module("hardware")._layer_bytes(model, np.array(10**6)) == matrices


def test_the_limit_counts_weights_once_a_step_and_kv_once_a_request():
    def seconds(family, **settings):
        sizes = {"num_hidden_layers": 1, "hidden_size": 2, "intermediate_size": 1, "vocab_size": 1}
        heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 2}
        spec = spec_of(AutoConfig.for_model(family, **sizes | heads | settings), family)
        gpu = import_module("hardware").Gpu(bytes_per_s=2, flops_per_s=float("inf"))
        return gpu.plain_seconds(outline(spec, torch.bfloat16), [10, 20], [3, 2])

    # The model has 24 weights, and 4 KV values for each token.
    assert seconds("mistral") == 2 * 24 + 4 * (11 + 12 + 21)
    assert seconds("mistral", sliding_window=15) == 2 * 24 + 4 * (11 + 12 + 15)
    # Two tokens choose 1.75 of four experts on average. The router has 8 weights, an expert 6.
    weights = sum(18 + 8 + 6 * experts for experts in (1.75, 1))
    experts = {"num_local_experts": 4, "num_experts_per_tok": 1}
    assert seconds("mixtral", **experts) == weights + 4 * (11 + 12 + 21)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_oss", GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}}),
        ("qwen3", {"intermediate_size": 64, "quantization_config": compressed_config()}),
    ],
)
def test_random_4_bit_weights_run_from_memory_and_from_files(tmp_path, family, settings):
    config = make_model(family, **settings).config
    config.dtype = "bfloat16"  # On a GPU, a config must name one.
    config.save_pretrained(tmp_path)
    options = ModelOptions(name=str(tmp_path))
    drawn = import_module("run_batchspec").Bench(options).target
    import_module("random_weights").write(tmp_path, drawn.device)
    loaded = import_module("run_batchspec").Bench(options).target
    assert loaded.weight_bytes == drawn.weight_bytes
    assert import_module("measuring").four_bit_name(tmp_path) in ("int4", "mxfp4")


def test_random_weights_give_the_same_digest_every_time(tmp_path):
    def digest():
        bench = import_module("run_batchspec").Bench(ModelOptions(name=str(tmp_path)))
        sampling = {"temperature": 0, "ignore_eos": True}
        workload = import_module("workloads").Workload("few", sampling, [[3, 4], [5]], [4, 4])
        return bench.run(bench.loop(DrafterOptions(kind="none"), 2), workload, seed=0).digest

    config = make_model().config
    config.dtype = "bfloat16"
    config.save_pretrained(tmp_path)
    assert digest() == digest()
