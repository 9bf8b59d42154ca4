model: {name: model, dtype: float32}
input: {path: prompts.csv}
prompt: {template: "{% if not topic %}{{ 1 / 0 }}{% endif %}Name {{ topic }}.", system: Be brief.}
sampling: {temperature: 0.8, top_p: 0.9, max_tokens: 12, n: 2, seed: 7, stop: [zz]}
engine: {max_requests: 4, kv_cache_tokens: 1024}
shard: {count: 2}
output: {dir: out, token_ids: true, logprobs: true}
