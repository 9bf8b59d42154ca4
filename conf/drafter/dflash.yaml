kind: dflash
name: null
tokens: auto
suffix: false
