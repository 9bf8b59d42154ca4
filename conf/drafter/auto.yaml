kind: auto
tokens: auto
