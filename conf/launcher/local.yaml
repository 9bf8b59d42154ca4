kind: local
devices: auto
