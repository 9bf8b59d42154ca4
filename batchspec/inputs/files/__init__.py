"""The source for `input.path`: finds, plans, checks and reads local and remote files."""
