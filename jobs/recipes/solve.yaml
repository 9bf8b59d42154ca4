# Samples solutions to the column `question` until one agrees with `answer`, as in GSM8K:
#   python -m batchspec job=jobs/recipes/solve.yaml input.path=problems.parquet output.dir=out
model.name: HuggingFaceTB/SmolLM2-1.7B-Instruct
recipe: {function: "jobs/recipes/solve.py:solve", args: {tries: 8}}
prompt.system: Solve the problem step by step, and end with the final number.
sampling: {temperature: 0.8, max_tokens: 512}
