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
  - name: deny-cloud-metadata
    cidrs: [169.254.0.0/16, 100.100.100.200, "fd00:ec2::254", "fe80::/10"]
    decision: deny
    message: The metadata service hands out the machine's credentials.

  - name: allow-registries
    registries: [npm, pypi, cargo, go, maven, rubygems]
    decision: allow
