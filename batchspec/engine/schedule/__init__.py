"""The host's half of a step: which requests run, and how many drafts they get."""
