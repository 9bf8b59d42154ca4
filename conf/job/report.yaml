# @package _global_
command: report
