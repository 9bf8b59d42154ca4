"""From a row to token ids, and from token ids back to text. Nothing here imports torch."""
