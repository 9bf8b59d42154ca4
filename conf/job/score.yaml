# @package _global_
command: score  # [Scores](recipes.md#scoring) given answers or labels, and generates nothing
