# Settings apply in this order: this file, the config groups, the job file, the command line.
# The comment after a key is its meaning, for --help and for scripts/key-tables.
defaults:
  - _self_
  - drafter: auto  # What [drafts tokens](speculation.md)
  - launcher: none  # What [starts the shards](clusters.md)
  - job: generate

command: generate

model:
  name: null  # A Hub name or a [folder](models.md)
  revision: null  # A branch, tag or commit on the Hub; `main` if unset
  dtype: auto  # `bfloat16`, `float16` or `float32`. `auto` is the checkpoint's on a GPU, float32 on a CPU, and the recorded one on a resume.
  quantization: null  # `fp8` stores the weights in [FP8](models.md#fp8)
  kv_cache_dtype: auto  # `fp8` stores the KV cache in [FP8](models.md#fp8)

input:
  path: null  # A [file, folder, glob or URL](input.md)
  dataset: null  # A `datasets` name, instead of a path
  rows: null  # A number of [rows without columns](input.md#rows-without-a-file), instead of a path
  subset: null  # The dataset's configuration
  split: null  # The dataset's split
  revision: null  # The dataset's branch, tag or commit
  limit: null  # Takes only the first rows of the whole job, not of each shard
  format: null  # The files' format, if their names do not tell it, or `openai` for [batch files](prompts.md#openai-batch-files)
  encoding: null  # A text file's encoding; detected if unset
  delimiter: null  # A CSV file's delimiter; detected if unset
  skip_lines: null  # Lines to skip at the top of each text file
  allow_partial: false  # Reads an [unfinished job's](input.md#another-jobs-output) rows so far

prompt:
  column: null  # The column of [text, messages or token ids](prompts.md); `prompt` if unset
  template: null  # Jinja over the row, instead of a column
  template_file: null  # A file that holds the template
  system: null  # A system message
  chat: null  # Whether to apply the chat template; true if unset and the model has one
  chat_template_file: null  # A file whose [chat template](prompts.md#another-chat-template) replaces the model's
  tools: null  # A `.json` file or a column with the [tools](prompts.md#tools) that the model is offered
  chat_template_kwargs: null  # A mapping of the chat template's [arguments](prompts.md#chat-template-arguments), such as `enable_thinking`
  continue_final_message: false  # [Continues](prompts.md#continuing-a-message) a last assistant message
  add_special_tokens: null  # Whether the tokenizer adds its BOS; true for raw text if unset
  truncate: null  # Shortens a long prompt on the `left`, in the `middle` or on the `right`
  max_tokens: null  # The length that truncation keeps
  sanitize_control_tokens: null  # Whether [control tokens](prompts.md#control-tokens) that a message spells stay text; true with a chat template if unset
  parse_json: null  # Whether the column's text is [JSON for messages](prompts.md#conversations) or token ids; by the column's name if unset

sampling:
  temperature: null  # 0 is greedy. If unset, [the model's](sampling.md#defaults), else 1.
  top_k: null  # Samples among this many tokens. If unset, the model's, else 0 for all.
  top_p: null  # Samples among the likeliest tokens with this total probability. If unset, the model's, else 1.
  min_p: null  # Drops tokens below this share of the likeliest one's probability. If unset, the model's, else 0.
  max_tokens: 1024  # Most tokens in a completion
  max_thinking_tokens: null  # Closes the thinking block after this many tokens, so that [an answer follows](sampling.md#a-thinking-budget)
  n: 1  # Samples of each row
  seed: 0  # Changes every row's [samples](sampling.md#reproducibility)
  stop: []  # A string, or a list of them, that [ends a completion](sampling.md#stopping)
  ignore_eos: false  # Generates past an EOS
  min_tokens: 0  # Tokens before a completion may stop
  stop_token_ids: []  # More tokens that end a completion
  repetition_penalty: null  # A [penalty](sampling.md#penalties) as in transformers. If unset, the model's, else 1.
  presence_penalty: 0.0  # Is subtracted from the logit of each token generated so far
  frequency_penalty: 0.0  # Is subtracted from a token's logit each time that it is generated
  logit_bias: null  # Maps token ids to numbers that are added to their logits
  json_schema: null  # A file, a mapping or JSON text that completions [must satisfy](sampling.md#structured-output)
  regex: null  # A pattern that completions must match
  choices: null  # A list of texts, of which each completion is one
  skip_special_tokens: true  # Whether special tokens are left out of `completion`
  columns: null  # Maps settings to the columns that hold [each row's own](sampling.md#per-row-settings)

recipe:
  function: null  # Runs this [function](recipes.md) for each row and sample, as in `recipes.py:solve`
  args: null  # A mapping of its keyword arguments
  timeout_seconds: 600.0  # A sample [fails](recipes.md#errors-and-limits) after this much time in which none of its calls runs
  max_calls: 10000  # A sample fails if it needs more calls
  concurrency: 4096  # Most samples that are unfinished at a time

score:
  column: null  # The column of answers, as text or token ids, that `command=score` [scores](recipes.md#scoring)
  choices: null  # The labels whose probabilities it compares

# Every drafter accepts these two keys at their defaults. A drafter's file lists the keys it uses.
drafter:
  name: null  # The [draft model or head](speculation.md)
  tokens: auto  # The drafts of a request in each step; `auto` verifies only those that pay for themselves

engine:
  device: auto  # `cpu`, `cuda` or `cuda:N`. `auto` is the CPU only if there is [no GPU](clusters.md#a-gpu-that-cannot-be-used).
  gpus: 1  # [Splits the model](clusters.md#one-model-on-several-gpus) over this many GPUs of the node, from `engine.device` on
  max_requests: auto  # Requests at a time. `auto` is 1,024 on a GPU and 64 on a CPU.
  kv_cache_tokens: auto  # The KV cache's size. `auto` is nearly all of a GPU's free memory; on a CPU, 4 GiB or one full context, within half of free memory.

shard:
  index: null  # The [shard](clusters.md#shards) to run; from a Slurm array if unset
  count: null  # The job's shards; from the manifest or a Slurm array if unset, else 1
  offset: 0  # Added to a Slurm array's index to give the shard

output:
  dir: null  # The folder for [the output](output.md), which may be [on S3](clusters.md#output-on-s3). The demo's default is a new temporary folder.
  flush_seconds: 300.0  # Finished rows are durable within this time
  token_ids: false  # Adds the column `token_ids`
  logprobs: false  # Adds the [logprob](output.md#logprobs) of each generated token
  top_logprobs: 0  # Adds this many of the likeliest tokens at each position, up to 128
  prompt_logprobs: false  # Adds the logprob of each token of the prompt
  reasoning: false  # Moves the thinking to [its own column](output.md#reasoning). gpt-oss and Gemma 4 turn it on.
  reasoning_tags: null  # What opens and closes the thinking; if unset, gpt-oss's or Gemma 4's own, else `[<think>,</think>]`
  tool_calls: false  # Moves the [tool calls](output.md#tool-calls) to their own column
  messages: false  # Adds the [conversation](output.md#messages-and-prompts) with its answer, as TRL reads it
  prompt: false  # Adds the prompt as the model read it
  parse_json: null  # The name of a column for the [parsed answer](output.md#parsed-json), typed by `sampling.json_schema`
  max_error_rate: 0.9  # The job [stops early](input.md#error-rows) above this share of failed rows; 1 never stops
  keep_from: null  # The folder of an earlier job, whose rows are kept in a [redo](clusters.md#redoing-failed-or-truncated-rows) or for a [grown input](clusters.md#an-input-that-has-gained-files)
  redo: null  # Which of its rows are generated again: `error`, `length` or `rejected`; the first two if unset

preview:
  rows: null  # The prompts that `job=preview` prints; 5 if unset

estimate:
  minutes: null  # How long `job=estimate` [runs its sample](clusters.md#estimating-a-job); 5 if unset
  hours: null  # The wanted duration, for which it gives a shard count; 4 if unset
  seed: null  # Chooses its sample of the input; 0 if unset

status:
  verify: null  # Makes `job=status` [check every part](clusters.md#damaged-parts) for damage

export:
  path: null  # Where `job=export` [writes](output.md#export): a file, a folder, a URL or `hf://datasets/OWNER/NAME`; inside `output.dir` if unset
  format: null  # `parquet`, `jsonl` or `openai`. If unset, `parquet` for a `.parquet` path or a Hub dataset, else `openai`.
  columns: null  # The columns to export, in this order; all if unset
  where: null  # An SQL condition that a row must meet, like `finish_reason = 'stop'`
  file_size: null  # The size of each file in an exported folder; `500MB` if unset
  allow_partial: null  # Exports the committed rows of an unfinished job

train:
  minutes: null  # How long `job=train_drafter` [trains](speculation.md#training-a-head); 10 if unset
