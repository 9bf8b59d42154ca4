# Answers the column `question` with a calculator:
#   python -m batchspec job=jobs/recipes/tool_loop.yaml input.path=problems.parquet output.dir=out
model.name: HuggingFaceTB/SmolLM3-3B
recipe: {function: "jobs/recipes/tool_loop.py:use_tools", args: {turns: 6}}
prompt.chat_template_kwargs: {enable_thinking: false}
sampling: {temperature: 0.6, max_tokens: 512}
