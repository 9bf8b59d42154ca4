"""What a job puts in its output folder. A listing of input must tell these from data."""

MANIFEST, REPORT, EXPORT = "manifest.json", "report.html", "openai_output.jsonl"
OWN_ENTRIES = ("data", "staging", "logs", MANIFEST, REPORT, EXPORT)
