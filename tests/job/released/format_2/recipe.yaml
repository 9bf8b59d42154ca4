model: {name: model, dtype: float32}
input: {path: topics}
recipe: {function: "stored_recipe.py:explore", args: {branches: 2}}
sampling: {temperature: 1, max_tokens: 6, n: 2, seed: 7, ignore_eos: true}
engine: {max_requests: 4, kv_cache_tokens: 1024}
shard: {count: 2}
output: {dir: recipe}
