# @package _global_
command: report  # Writes [`report.html`](output.md#the-report) into `output.dir`
