# Two rewrites of each document. Copy it, then:
#   python -m batchspec job=jobs/rephrase.yaml input.path=documents.parquet output.dir=out
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

prompt:
  template: |-
    Rewrite the document as a step-by-step tutorial.

    {{ text }}
  truncate: middle

sampling:
  temperature: 0.8
  max_tokens: 512
  n: 2
