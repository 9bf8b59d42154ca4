# @package _global_
command: status  # [Checks](clusters.md#status) what is done
