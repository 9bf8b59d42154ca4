# @package _global_
command: export
