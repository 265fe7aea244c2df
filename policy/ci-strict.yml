# For unattended builds: nothing outside the workspace changes but temporaries and package caches.
version: 1
name: ci-strict
description: The workspace and the package registries only.
extends: [parts/guards, parts/workspace, parts/scratch]
defaults:
  command: allow

file_rules:
  - name: allow-package-caches
    paths:
      - "~/.{npm,cache/pip,cache/uv,cache/yarn,cache/go-build,m2/repository,gradle/caches}/**"
      - "~/.cargo/{registry,git,.package-cache*,.global-cache*}/**"
      - "~/go/pkg/**"
    decision: allow

  - name: allow-cache-folders
    paths: ["~/{.cache,.cargo,.m2,.gradle,go}"]
    operations: [mkdir]
    decision: allow

network_rules:
  - name: allow-registries
    registries: [npm, pypi, cargo, go, maven, rubygems]
    decision: allow
