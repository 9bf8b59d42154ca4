"""Fits a draft head to the text of a job, against the frozen target. It sees token ids only."""
