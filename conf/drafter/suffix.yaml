kind: suffix
tokens: auto
