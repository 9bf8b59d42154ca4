# @package _global_
command: status
