# For a person at the keyboard who wants the network open and the secrets closed.
version: 1
name: dev-safe
description: As agent-default, with the whole network open but for cloud metadata.
extends: agent-default
defaults:
  network: allow

command_rules:
  - name: allow-network-tools
    commands: [nc, "nc.*", ncat, netcat, socat, "socat[0-9]", telnet, "telnet.*", inetutils-telnet]
    decision: allow
