"""The names of the entries in a job's output folder, which the readers of inputs also need."""

import re

MANIFEST, REPORT, EXPORT = "manifest.json", "report.html", "openai_output.jsonl"
STREAM_END, EXPORT_FOLDER = "stream_end.json", "export"
OWN_ENTRIES = ("data", "staging", "logs", MANIFEST, REPORT, EXPORT)
# This matches a learned head's files and the default export's. Others beside them may be input.
OWN_FILE = re.compile(r"drafter/\d+/[^/]+|export/data/train-\d{5}-of-\d{5}\.\w+")
PART = re.compile(r"part-(\d{5})-(\d{6,})\.parquet")  # It captures the shard and the part's number.
# macOS, Spark and NFS leave these in a folder. They hold no rows.
CLUTTER = re.compile(r"\.DS_Store|_SUCCESS|\._.*|\.nfs.*")
