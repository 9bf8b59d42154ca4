command: score
model: {name: model, dtype: float32}
input: {path: finished, allow_partial: true}
prompt: {template: "Row {{ row_index }}, sample {{ sample_index }}"}
score: {column: token_ids, choices: [a, bc]}
engine: {max_requests: 4, kv_cache_tokens: 1024}
shard: {count: 2}
output: {dir: scored, keep_from: partly_scored, redo: []}
