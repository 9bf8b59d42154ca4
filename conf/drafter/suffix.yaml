kind: suffix
name: null
tokens: auto
