# Development works; secrets, privilege and anything that would outlive the session do not.
version: 1
name: agent-default
description: The default. Builds, tests and installs in the workspace, with the toolchains in the home folder.
extends: [parts/guards, parts/workspace, parts/scratch, parts/toolchains]
defaults:
  command: allow

network_rules:
  - name: deny-cloud-metadata
    cidrs: [169.254.0.0/16, 100.100.100.200, "fd00:ec2::254", "fe80::/10"]
    decision: deny
    message: The metadata service hands out the machine's credentials.

  - name: allow-loopback
    cidrs: [127.0.0.0/8, "::1"]
    decision: allow

  - name: allow-registries
    registries: [npm, pypi, cargo, go, maven, rubygems]
    decision: allow
