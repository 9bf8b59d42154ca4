"""The state that layers keep between steps, with its host manager and its device store."""
