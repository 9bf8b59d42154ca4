"""Checks the MTP head's wiring against vLLM, since a miswired head still gives the right text.

    python jobs/benchmark/mtp_wiring.py train FOLDER --gsm8k FILE
    python jobs/benchmark/mtp_wiring.py batchspec FOLDER
    python jobs/benchmark/mtp_wiring.py vllm FOLDER

The first trains a small Qwen3.5 with its head, and saves it in the published layout. The others
print the greedy acceptance length of the head alone on that folder, for held-out questions.
"""

import argparse
import copy
import json
import time
from pathlib import Path

import pyarrow.parquet as pq
import torch
from run_vllm import start_vllm
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from workloads import Workload, qwen3_5_config

_SIZES = {
    "vocab_size": 2048,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "max_position_embeddings": 1024,
}
_HELD_OUT, _OUTPUT, _DRAFTS = 256, 192, 3
_ROWS, _LENGTH = 96, 192  # of a training batch


class ReferenceMtp(nn.Module):
    """The head from transformers' own modules. A checkpoint has its parameters under "mtp."."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        inner, hidden = model.model, model.config.hidden_size
        attending = [layer for layer in inner.layers if hasattr(layer, "self_attn")]
        self.layers = nn.ModuleList([copy.deepcopy(attending[-1])])
        self.fc = nn.Linear(2 * hidden, hidden, bias=False)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            setattr(self, name, copy.deepcopy(inner.norm))

    def forward(self, model: PreTrainedModel, next_tokens: Tensor, states: Tensor) -> Tensor:
        """`states` [rows, length, hidden] are the model's, each a position before its token."""
        embedded = self.pre_fc_norm_embedding(model.model.embed_tokens(next_tokens))
        x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(states)], -1))
        positions = torch.arange(x.shape[1], device=x.device)[None]
        axes = positions.expand(3, 1, -1) if "3_5" in model.config.model_type else positions
        mask = x.new_full((x.shape[1], x.shape[1]), -torch.inf).triu(1)[None, None]
        angles = model.model.rotary_emb(x, axes)
        return self.norm(self.layers[0](x, position_embeddings=angles, attention_mask=mask))


def train(folder: Path, gsm8k: Path, seconds: float) -> None:
    rows = pq.read_table(gsm8k).to_pylist()
    texts = [f"{row['question']}\n{row['answer']}\n\n" for row in rows[_HELD_OUT:]]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, _SIZES["vocab_size"], show_progress=False)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ids = [i for text in tokenizer.encode_batch(texts) for i in text.ids]
    windows = torch.tensor(ids, device=device).unfold(0, _LENGTH + 2, 1)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(qwen3_5_config(_SIZES)))
    config = AutoConfig.from_pretrained(folder).get_text_config()
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(device)
    head = ReferenceMtp(model).to(device)
    optimizer = torch.optim.AdamW(parameters := [*model.parameters(), *head.parameters()])
    start, step = time.monotonic(), 0
    while (elapsed := (time.monotonic() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = 3e-3 * min((step := step + 1) / 20, 1 - elapsed)
        batch = windows[torch.randint(len(windows), (_ROWS,))]
        with torch.autocast(device, torch.bfloat16):
            states = model.model(batch[:, :-2], use_cache=False).last_hidden_state
            own = cross_entropy(model.lm_head(states).flatten(0, 1), batch[:, 1:-1].flatten())
            ahead = model.lm_head(head(model, batch[:, 1:-1], states))
            drafted = cross_entropy(ahead.flatten(0, 1), batch[:, 2:].flatten())
        optimizer.zero_grad()
        (own + drafted).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
    print(json.dumps({"steps": step, "loss": own.item(), "mtp_loss": drafted.item()}))
    tensors = model.model.state_dict(prefix="model.language_model.")
    tensors |= model.lm_head.state_dict(prefix="lm_head.") | head.state_dict(prefix="mtp.")
    save_file({name: x.bfloat16() for name, x in tensors.items()}, folder / "model.safetensors")
    prompts = [tokenizer.encode(f"{row['question']}\n").ids for row in rows[:_HELD_OUT]]
    (folder / "prompts.json").write_text(json.dumps(prompts))


def ours(folder: Path, prompts: list[list[int]]) -> tuple[int, int]:
    """Returns the accepted drafts, and the steps that verified drafts."""
    from run_batchspec import Bench

    from batchspec.core.checkpoint import Checkpoint
    from batchspec.core.options import ModelOptions
    from batchspec.drafters.eagle import EagleDrafter
    from batchspec.drafters.heads.mtp import PREFIX, MtpHead
    from batchspec.drafters.tree.shape import TreeShape
    from batchspec.engine.limits import Settings
    from batchspec.engine.loop import Loop
    from batchspec.models.files import read_tensors

    bench = Bench(ModelOptions(name=str(folder)))
    head = MtpHead(bench.target, read_tensors(Checkpoint.find(str(folder)).weight_files(), PREFIX))
    drafter = EagleDrafter(TreeShape.chain(_DRAFTS), head, bench.target.kernels)
    loop = Loop(bench.target, drafter, True, Settings(max_requests=64, kv_cache_tokens=2**16))
    greedy = {"temperature": 0.0, "ignore_eos": True}
    requests = bench.requests(Workload("", greedy, prompts, [_OUTPUT] * len(prompts)), seed=0)
    for request in requests:
        loop.add(request)
    while loop.busy:
        loop.step()
    steps = sum(request.acceptance().steps for request in requests)
    return len(prompts) * _OUTPUT - steps, steps - len(prompts)


def theirs(folder: Path, prompts: list[list[int]]) -> tuple[int, int]:
    from vllm import SamplingParams

    settings = {
        "speculative_config": {"method": "mtp", "num_speculative_tokens": _DRAFTS},
        "language_model_only": True,
        "skip_tokenizer_init": True,
        "gdn_prefill_backend": "triton",
        "enforce_eager": True,
        "disable_log_stats": False,
        "max_num_seqs": 64,
        "gpu_memory_utilization": 0.05,
        "kv_cache_memory_bytes": 2**31,
    }
    llm = start_vllm(folder, settings)
    greedy = SamplingParams(temperature=0, max_tokens=_OUTPUT, ignore_eos=True, detokenize=False)
    llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
    counters = {metric.name: metric for metric in llm.get_metrics()}
    accepted, steps = (
        counters[f"vllm:spec_decode_num_{name}"].value for name in ("accepted_tokens", "drafts")
    )
    return accepted, steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["train", "batchspec", "vllm"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gsm8k", type=Path, help="Parquet with question and answer")
    parser.add_argument("--seconds", type=float, default=60, help="of training")
    args = parser.parse_args()
    if args.action == "train":
        if not args.gsm8k:
            parser.error("training needs --gsm8k")
        return train(args.folder, args.gsm8k, args.seconds)
    prompts = json.loads((args.folder / "prompts.json").read_text())
    accepted, steps = (ours if args.action == "batchspec" else theirs)(args.folder, prompts)
    print(json.dumps({"engine": args.action, "acceptance_length": round(1 + accepted / steps, 3)}))


if __name__ == "__main__":
    main()
