"""What to tell someone who writes a setting as vLLM or another tool would take it."""

_ONE_GPU = "A model runs on one GPU; launcher=local runs a shard on each."
_DRAFTERS = "Use drafter=, drafter.name and drafter.tokens."
_ADVICE = {
    "dataset": "Use input.dataset.",
    "input": "Use input.path.",
    "input_file": "Use input.path.",
    "model": "Use model.name.",
    "output": "Use output.dir.",
    "output.path": "Use output.dir.",
    "output_dir": "Use output.dir.",
    "output_file": "Use output.dir; job=export then writes an OpenAI batch file.",
    "overwrite": "A job only resumes: delete its output.dir, or name another.",
    "resume": "Running a job again resumes it.",
    "batch_size": "Use engine.max_requests.",
    "max_num_seqs": "Use engine.max_requests.",
    "gpu_memory_utilization": "The KV cache takes the free memory, or engine.kv_cache_tokens.",
    "max_model_len": "The context is the model's own; prompt.truncate shortens long prompts.",
    "max_new_tokens": "Use sampling.max_tokens.",
    "tensor_parallel_size": _ONE_GPU,
    "pipeline_parallel_size": _ONE_GPU,
    "data_parallel_size": _ONE_GPU,
    "trust_remote_code": "Code from a model's repository is never run.",
    "enable_prefix_caching": "Prefixes are always cached.",
    "speculative_config": _DRAFTERS,
    "num_speculative_tokens": _DRAFTERS,
}
_DRAFTER_NAMES = {"ngram": "suffix", "eagle3": "eagle", "draft_model": "model", "dspark": "dflash"}


def advice_for_key(key: str) -> str | None:
    return _ADVICE.get(key) or _ADVICE.get(key.rpartition(".")[2])


def advice_for_drafter(name: object) -> str | None:
    ours = _DRAFTER_NAMES.get(str(name))
    return ours and f"The nearest is drafter={ours}."
