# Rephrases the column `text`, however long it is:
#   python -m batchspec job=jobs/recipes/chunks.yaml input.path=documents.parquet output.dir=out
model.name: HuggingFaceTB/SmolLM2-1.7B-Instruct
recipe: {function: "jobs/recipes/chunks.py:rephrase", args: {chunk_tokens: 400}}
sampling: {temperature: 0.7, max_tokens: 1024}
