# Settings apply in this order: this file, the config groups, the job file, the command line.
defaults:
  - _self_
  - drafter: auto
  - launcher: none
  - job: generate

command: generate

model:
  name: null
  revision: null
  dtype: auto
  quantization: null
  kv_cache_dtype: auto

input:
  path: null
  dataset: null
  subset: null
  split: null
  revision: null
  limit: null
  format: null
  encoding: null
  delimiter: null
  skip_lines: null
  allow_partial: false

prompt:
  column: null
  template: null
  template_file: null
  system: null
  chat: null
  chat_template_kwargs: null
  continue_final_message: false
  add_special_tokens: null
  truncate: null
  max_tokens: null
  sanitize_control_tokens: null
  parse_json: null

sampling:
  temperature: null
  top_k: null
  top_p: null
  min_p: null
  max_tokens: 1024
  n: 1
  seed: 0
  stop: []
  ignore_eos: false
  min_tokens: 0
  stop_token_ids: []
  repetition_penalty: null
  presence_penalty: 0.0
  frequency_penalty: 0.0
  logit_bias: null
  json_schema: null
  regex: null
  choices: null
  skip_special_tokens: true
  columns: null

# Every drafter accepts these two keys at their defaults. A drafter's file lists the keys it uses.
drafter:
  name: null
  tokens: auto

engine:
  device: auto
  max_requests: auto
  kv_cache_tokens: auto

shard:
  index: null
  count: null
  offset: 0

output:
  dir: null
  flush_seconds: 300.0
  token_ids: false
  logprobs: false
  top_logprobs: 0
  prompt_logprobs: false
  reasoning: false
  reasoning_tags: null
  max_error_rate: 0.9
  keep_from: null
  redo: null

preview:
  rows: null

status:
  verify: null

export:
  path: null

train:
  minutes: null
