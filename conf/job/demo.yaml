# @package _global_
command: demo  # Runs a few built-in prompts and prints the results

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

sampling:
  temperature: 0
  max_tokens: 64

# The number of draft tokens is fixed, so that the statistics show drafts even where they are slower.
drafter:
  tokens: 3
