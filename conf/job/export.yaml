# @package _global_
command: export  # [Writes the rows](output.md#export) in the input's order, as Parquet, JSONL or OpenAI's batch format
