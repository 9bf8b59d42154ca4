# Grades each solution that jobs/reason.yaml wrote against the input's `answer` column:
#   python -m batchspec job=jobs/judge.yaml input.path=solutions output.dir=verdicts
model:
  name: Qwen/Qwen2.5-0.5B-Instruct

prompt:
  system: You grade solutions. Reply in JSON, with a short "explanation" and then "correct".
  # A solution cut off while thinking is empty. One that failed is null, which fails its row here
  # too, so it gets no verdict.
  template: |-
    Problem: {{ problem }}

    Reference answer: {{ answer }}

    Solution: {{ "(none was given)" if completion == "" else completion }}

    Does the solution's final answer agree with the reference answer?

sampling:
  json_schema: jobs/judge.schema.json
  temperature: 0
  max_tokens: 2048  # above the longest verdict that the schema allows
