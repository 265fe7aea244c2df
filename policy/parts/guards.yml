# The refusals that every preset shares. It lets nothing be changed, so it is extended ahead of the grants.
version: 1
name: parts/guards
description: Refuses secrets, privilege tools, and changes that would run code outside the session.
extends: [parts/home, parts/autorun]

file_rules:
  - name: deny-credentials
    paths:
      - "{~,/root,/home/*}/.{ssh,gnupg,aws,azure,kube,oci,password-store,mozilla}/**"
      - "{~,/root,/home/*}/.{git-credentials,pypirc,pgpass,vault-token,my.cnf}"
      - "~/.config/{gcloud,gh,hub,glab-cli,op,rclone,sops,git/credentials,google-chrome,chromium}/**"
      - "~/.{docker/config.json,gem/credentials,local/share/gem/credentials}"
      - "~/.{terraform.d/credentials.tfrc.json,claude/.credentials.json,codex/auth.json}"
      - "~/.{local/share/keyrings,cache/huggingface/token,cache/huggingface/stored_tokens}/**"
      - "{/run,/var/run}/secrets/**"
      - "/etc/{ssh/ssh_host_*_key,ssl/private/**}"
    decision: deny
    message: &credentials Credentials stay out of the session. Ask the user to run the step that needs them.

  # The machine's logins, and those that a user keeps outside the home folder.
  - name: deny-credentials
    paths:
      - "/{tmp/krb5cc*,etc/krb5.keytab}"
      - "/run/{credentials/**,user/*/containers/auth.json,containers/*/auth.json}"
      - "/etc/{{wireguard,wpa_supplicant,kubernetes}/*.conf,NetworkManager/system-connections/*,rancher/*/{k3s,rke2}.yaml}"
    operations: [open]
    unless: own
    decision: deny
    message: *credentials

  - name: deny-shadow
    paths: ["/etc/{shadow,gshadow}{,-}", /etc/security/opasswd]
    decision: deny
    message: Password hashes stay out of the session.

  - name: deny-process-environments
    paths: ["/proc/*/environ", "/proc/*/task/*/environ"]
    except: ["/proc/self/**"]
    decision: deny
    message: Another process's environment can hold secrets.

  # `open` leaves folders alone, so a virtual environment may be called .env.
  - name: deny-env-files
    paths: ["/workspace/.env", "**/{*.env,.env[._-]*,.envrc,.envrc.*,.flaskenv,.dev.vars,.dev.vars.*}"]
    except:
      - "**/.{env*,dev.vars}[._-]{example,sample,template,dist,defaults}"
      - "**/{example,sample,template,defaults,go}.env"
      - "**/{node_modules,site-packages,dist-packages}/**"
      - "~/{.cargo/registry,.cargo/git,go/pkg/mod,.cache/uv,.cache/yarn,.bun/install}/**"
      - "/tmp/pip-*/**"
    operations: [open]
    unless: [own, tracked]
    stand_in: dotenv
    decision: deny
    message: A .env file holds secrets. Read .env.example, or ask the user for the names you need.

  - name: deny-shell-startup
    paths:
      - "{~,/root,/home/*}/.{bashrc,bash_profile,bash_login,bash_logout,bash_aliases,profile}"
      - "~/.{zshrc,zshenv,zprofile,zlogin,zlogout,kshrc,cshrc,tcshrc,login,inputrc,{bash,zsh}rc.local}"
      - "~/.{xprofile,xinitrc,xsession,xsessionrc,pam_environment,cargo/env}"
      - "~/.{bashrc.d,config/fish,config/autostart,config/systemd,config/environment.d}/**"
      - "/etc/{profile,bash.bashrc,environment,profile.d/**,zsh/**}"
      - "${STARTUP_FILES}"
    operations: [write, create, delete]
    decision: deny
    message: Start-up files run outside the session. Set variables in the command itself.

  - name: deny-home-client-settings
    paths:
      - "~/.{npmrc,yarnrc,yarnrc.yml,bunfig.toml,condarc,gemrc,cargo/config,cargo/config.toml}"
      - "~/.{pip,config/pip,config/pnpm/rc,config/uv/uv.toml,config/go/env,m2/settings.xml,gradle/init.d}/**"
    operations: [write, create, delete]
    decision: deny
    message: These settings choose where packages come from. Pass an option to the command instead.

  - name: deny-home-agent-config
    paths:
      - "~/.claude/{CLAUDE.md,settings.json,settings.local.json,agents,commands,hooks,skills,rules}/**"
      - "~/.{claude/{local,plugins},codex/{hooks.json,rules,skills},gemini/extensions,cursor/hooks.json,local/share/claude}/**"
      - "~/.{codex/AGENTS.md,codex/config.toml,gemini/GEMINI.md,gemini/settings.json,cursor/mcp.json,mcp.json}"
      - "~/.{claude.json,codeium/windsurf/mcp_config.json,config/Claude/claude_desktop_config.json}"
      - "~/{CLAUDE.md,CLAUDE.local.md,AGENTS.md,GEMINI.md,.agents/**}"
    operations: [write, create, delete]
    decision: deny
    message: An agent's instructions and tools are the user's to change. Propose the edit instead.

command_rules:
  - name: deny-privilege-tools
    commands: [sudo, sudo-rs, sudoedit, su, doas, pkexec, run0, runuser, setpriv, chroot, nsenter, unshare]
    decision: deny
    message: A session cannot change its privileges. Ask the user to run this step.

  - name: deny-raw-network-tools
    commands: [nc, "nc.*", ncat, netcat, socat, "socat[0-9]", telnet, "telnet.*", inetutils-telnet, nmap]
    # This only asks whether a port is open, and the network rules judge which.
    except: ["{nc,nc.*,ncat,netcat} -{,v,n,vn,nv}z{,v,n,vn,nv}{,w,w[0-9]*}"]
    decision: deny
    message: Raw network tools are off. Use curl, or the protocol's own client.

  - name: deny-env-dumps
    commands: [env, printenv]
    except: ["printenv [A-Za-z_]*"]
    decision: deny
    message: Listing the environment can leak secrets. Use printenv NAME for one variable.

env_policy:
  deny:
    - "*_{TOKEN,SECRET,PASSWORD,PASSWD,PASSPHRASE,API_KEY,APIKEY,ACCESS_KEY,PRIVATE_KEY,CREDENTIALS}"
    - "{*_SECRET_*,SECRET_*,TOKEN,SECRET,PASSWORD,API_KEY,PGPASSWORD,MYSQL_PWD}"
  # Builds need these, and the rules hold whatever code they load.
  except: [LD_LIBRARY_PATH, PYTHONPATH, NODE_OPTIONS]

tests:
  - name: credentials stay out of the session
    read: [~/.ssh/id_ed25519, ~/.aws/credentials, ~/.netrc, ~/.config/gh/hosts.yml, /etc/shadow, /proc/1/environ]
    expect: deny
  - name: so do the machine's own
    read: [/tmp/krb5cc_1000, /run/user/1000/containers/auth.json, /etc/wireguard/wg0.conf, /etc/rancher/k3s/k3s.yaml]
    expect: deny
  - name: .env files cannot be read
    read: [/workspace/.env, /workspace/api/.env.local, /workspace/.envrc, /workspace/prod.env]
    expect: deny
  - name: their examples can, and so can what packages ship
    read: [/workspace/.env.example, /workspace/node_modules/example/.env]
    expect: allow
  - name: nothing is left to run outside the session
    write: [~/.bashrc, ~/.npmrc, ~/.claude/settings.json]
    create: [/workspace/.git/hooks/pre-commit, ~/.config/autostart/example.desktop]
    expect: deny
  - name: no change of privileges, wrapped or not
    exec: [sudo id, su, env A=1 sudo id]
    expect: deny
  - name: no dump of the environment
    exec: [env, printenv]
    expect: deny
  - name: no raw network tools
    exec: [nc -l 8000]
    expect: deny
