# Where compilers, version managers and package clients keep their files.
version: 1
name: parts/toolchains
description: Grants the hidden entries of the home folder, and the toolchain folders beside them.

file_rules:
  - name: allow-toolchains
    paths:
      - "~/.*/**"
      - "~/.{cache,local,npm,cargo,rustup,pyenv,nvm,m2,gradle}/**"
      - "~/{go,sdk,miniconda3,miniforge3,anaconda3,micromamba}/**"
      - "/usr/local/{cargo,rustup}/**"
    decision: allow

  # Container images ship Python without bytecode, and root's first import writes it.
  - name: allow-bytecode
    paths: ["{/usr/lib,/usr/local/lib,/opt}/**/__pycache__/**"]
    decision: allow
