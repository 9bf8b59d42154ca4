# @package _global_
command: preview  # [Prints the first prompts](prompts.md#preview), without loading weights
