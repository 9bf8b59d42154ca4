# @package _global_
command: generate
