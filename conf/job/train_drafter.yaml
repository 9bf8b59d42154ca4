# @package _global_
defaults:
  - override /drafter: eagle

command: train_drafter
