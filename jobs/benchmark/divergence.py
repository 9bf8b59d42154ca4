"""How far quantization moves a model: KL(bfloat16 || quantized) of the next token, over real text.

    python jobs/benchmark/divergence.py MODEL FILE.parquet COLUMN [--checkpoint QUANTIZED]...

With no checkpoint, it compares batchspec's own FP8 settings.

Without a GPU, the kernels' PyTorch twins stand in for them. They round the same values to FP8, but
sum more exactly than its tensor cores.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq
import torch
from measuring import gpu_facts, positive
from torch import Tensor

from batchspec.cache.store import scratch_cache
from batchspec.core.checkpoint import Checkpoint
from batchspec.core.options import ModelOptions
from batchspec.device.choice import choose_device, kernels_for
from batchspec.layers.batch import Batch
from batchspec.models.config import read_spec
from batchspec.models.decoder import Decoder, load_decoder
from batchspec.models.files import read_tensors
from batchspec.models.protocol import forward
from batchspec.models.quantization import with_packed_modules, with_precision
from batchspec.models.spec import require_fused
from batchspec_kernels.attention.paging import pages_for

_VARIANTS = [("fp8", "auto"), (None, "fp8"), ("fp8", "fp8")]


def logprobs(model: Decoder, ids: list[int]) -> Tensor:
    tokens, pages = torch.tensor(ids, device=model.device), pages_for(len(ids))
    batch = Batch.of_texts(tokens, tokens.new_tensor([len(ids)]))
    states = forward(model, batch, scratch_cache(model.states, 1, pages, model.device))
    return model.logits(states).float().log_softmax(1)


def compare(
    name: str, texts: list[str], tokens: int, others: list[str]
) -> Iterator[dict[str, object]]:
    checkpoint, device = Checkpoint.find(name), choose_device("auto")
    require_fused(read_spec(checkpoint), "quantization")
    documents = [ids[:tokens] for ids in checkpoint.tokenizer()(texts)["input_ids"]]

    def load(name: str, quantization: str | None, cache: str) -> Decoder:
        checkpoint = Checkpoint.find(name)
        spec = with_packed_modules(read_spec(checkpoint))
        options = ModelOptions(name=name, quantization=quantization, kv_cache_dtype=cache)
        tensors = read_tensors(checkpoint.weight_files())
        variant, kernels = with_precision(spec, options), kernels_for(device)
        return load_decoder(variant, tensors, torch.bfloat16, device, kernels, False)

    model = load(name, None, "auto")
    exact = [logprobs(model, ids).cpu() for ids in documents]
    del model  # two copies of a large one would not fit
    variants = [(other, None, "auto") for other in others] or [(name, *v) for v in _VARIANTS]
    for source, quantization, cache in variants:
        model, divergences, agreements = load(source, quantization, cache), [], []
        for ids, on_host in zip(documents, exact, strict=True):
            p, q = on_host.to(device), logprobs(model, ids)
            divergences.append((p.exp() * (p - q)).sum(1))
            agreements.append(p.argmax(1) == q.argmax(1))
        del model
        yield {
            "checkpoint": source,
            "quantization": quantization,
            "kv_cache_dtype": cache,
            "tokens": sum(map(len, documents)),
            "mean_kl": round(torch.cat(divergences).mean().item(), 4),
            "same_top_token": round(torch.cat(agreements).float().mean().item(), 3),
        }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a Hub name or a folder, unquantized")
    parser.add_argument("file", type=Path)
    parser.add_argument("column")
    parser.add_argument("--documents", type=positive, default=16, help="the longest are taken")
    parser.add_argument("--tokens", type=positive, default=512, help="of each")
    parser.add_argument("--checkpoint", action="append", default=[], help="a quantized copy")
    args = parser.parse_args()
    texts = pq.read_table(args.file, columns=[args.column])[args.column].drop_null().to_pylist()
    longest = sorted(texts, key=len, reverse=True)[: args.documents]
    with torch.inference_mode():
        for result in compare(args.model, longest, args.tokens, args.checkpoint):
            print(json.dumps({"model": args.model, **gpu_facts(), **result}), flush=True)


if __name__ == "__main__":
    main()
