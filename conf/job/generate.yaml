# @package _global_
command: generate  # Runs or resumes one shard
