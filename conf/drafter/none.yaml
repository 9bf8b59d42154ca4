kind: none
name: null
tokens: auto
