# For looking at code that is not trusted, or with an agent that is not.
version: 1
name: agent-sandbox
description: A read-only workspace and no network. Only temporary folders can be written.
extends: [parts/guards, parts/scratch]
defaults:
  command: allow

file_rules:
  - name: deny-workspace-changes
    paths: ["/workspace/**"]
    operations: [write, create, delete]
    decision: deny
    message: The workspace is read-only. Write to a temporary folder, or propose the change.

network_rules:
  - name: deny-network
    decision: deny
    message: This session has no network.
