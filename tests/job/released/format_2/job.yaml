model: {name: model, dtype: float32}
input: {path: prompts.jsonl}
prompt: {template: "{{ ['Name', 'List'] | random }} {{ order.items }} {{ order | tojson }}<|end|>"}
sampling: {temperature: 0.8, max_tokens: 12, n: 2, seed: 7, skip_special_tokens: false}
engine: {max_requests: 4, kv_cache_tokens: 1024}
shard: {count: 2}
output: {dir: out, token_ids: true, reasoning: true}
