"""Input rows, prompts, shards, and the output folder. Nothing here imports torch."""
