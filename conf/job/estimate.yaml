# @package _global_
command: estimate  # [Projects](clusters.md#estimating-a-job) tokens, GPU-hours and shards from a short trial, and writes nothing
