kind: none
