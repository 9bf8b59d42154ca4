# Eight solutions to each problem, with the thinking in a column of its own. Copy it, then:
#   python -m batchspec job=jobs/reason.yaml input.path=problems.parquet output.dir=solutions
model:
  name: Qwen/Qwen3-0.6B

prompt:
  template: |-
    {{ problem }}

    Reason step by step, and give the final answer on the last line.

sampling:
  temperature: 0.6
  top_p: 0.95
  max_tokens: 8192
  n: 8

output:
  reasoning: true
