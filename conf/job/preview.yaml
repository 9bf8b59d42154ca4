# @package _global_
command: preview
