# Grows the column `prompt` into a dialogue:
#   python -m batchspec job=jobs/recipes/dialogue.yaml input.path=prompts.parquet output.dir=out
model.name: HuggingFaceTB/SmolLM2-1.7B-Instruct
recipe: {function: "jobs/recipes/dialogue.py:talk", args: {turns: 3}}
sampling: {temperature: 0.7, max_tokens: 512}
