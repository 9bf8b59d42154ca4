# Writes instructions and answers from nothing:
#   python -m batchspec job=jobs/recipes/magpie.yaml input.rows=1000 output.dir=out
model.name: HuggingFaceTB/SmolLM2-1.7B-Instruct
recipe: {function: "jobs/recipes/magpie.py:magpie", args: {instruction_tokens: 128}}
sampling: {temperature: 0.7, max_tokens: 1024}
