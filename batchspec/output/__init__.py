"""The output folder: its manifest, its parts and what is made from them. It needs no torch."""
