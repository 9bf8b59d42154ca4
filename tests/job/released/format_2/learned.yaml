drafter: learn
model: {name: model, dtype: float32}
input: {rows: 48}
prompt: {template: "Count from {{ row_index }}."}
sampling: {temperature: 0.05, max_tokens: 16, seed: 7, ignore_eos: true}
engine: {max_requests: 4, kv_cache_tokens: 1024}
shard: {count: 2}
output: {dir: learned, messages: true, prompt: true}
