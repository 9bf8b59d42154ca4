"""The Transformers backend: a decoder runs on transformers' modules, with our attention."""
