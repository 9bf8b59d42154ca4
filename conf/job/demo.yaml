# @package _global_
command: demo

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

sampling:
  temperature: 0
  max_tokens: 64

# A fixed width, so that drafts show in the statistics whether or not they pay on this machine.
drafter:
  tokens: 3
