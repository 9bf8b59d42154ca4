"""Input rows, prompts, shards, and the output folder. Nothing here imports torch.

A row is read by a `source` (`files` with its `formats`, or `dataset_source`). The `feed` takes
those that the ledger in `shards` lacks, learns from `asks` what each wants, and has `prompts`
encode it. Its completions go to the `writer`, which gives them the columns of `results` and
commits them to the `folder`, whose `manifest` holds the input's `plan`.
"""
