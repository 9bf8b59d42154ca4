"""The page that `job=report` writes."""
