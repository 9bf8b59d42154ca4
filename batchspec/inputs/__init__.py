"""Input sources and their file formats. Nothing here imports torch."""
