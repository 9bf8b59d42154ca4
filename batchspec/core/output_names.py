"""The names of the entries in a job's output folder, which a listing of its input leaves out."""

MANIFEST, REPORT, EXPORT = "manifest.json", "report.html", "openai_output.jsonl"
OWN_ENTRIES = ("data", "staging", "logs", MANIFEST, REPORT, EXPORT)
