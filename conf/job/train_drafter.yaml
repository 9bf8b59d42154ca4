# @package _global_
defaults:
  - override /drafter: eagle

command: train_drafter  # [Trains a draft head](speculation.md#training-a-head) on a job's output
