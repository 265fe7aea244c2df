# What the user's own git, shell, editor or Python would run later, with nobody asking for it.
# This part follows parts/guards, which extends it.
version: 1
name: parts/autorun
description: Refuses changes that would have code run outside the session.

file_rules:
  # A rule that names `.git/config` or `.git/hooks` covers every folder that git takes for a repository.
  - name: deny-git-hooks
    paths: ["**/.git/hooks/*/**"]
    except: ["**/hooks/*.sample"]
    unless: own_folder
    changes: git_hooks
    decision: deny
    message: &hooks A hook would run outside the session. Ask the user to install it.

  # The workspace's own git runs these in a nested repository too.
  - name: deny-git-hooks
    paths: ["**/.git/modules/**/hooks/*/**", "**/post-index-change", "**/hooks/reference-transaction"]
    except: ["**/hooks/*.sample", "**/.git/modules/**/refs/**"]
    changes: git_hooks
    decision: deny
    message: *hooks

  # parts/workspace has these where git may check them out.
  - name: deny-git-hooks
    paths: ["${GIT_HOOKS}/*"]
    except: ["/workspace/**", "**/*.sample"]
    changes: git_hooks
    decision: deny
    message: *hooks

  - name: deny-git-config
    paths:
      - "**/.git/{config,modules/**/config}"
      - "**/config.worktree"
      - "{~,/root,/home/*}/.gitconfig"
      - "{${CONFIG_HOMES}/git/config,${GIT_CONFIGS}}"
    changes: git_commands
    decision: deny
    message: It would do so outside the session too. Use `git -c KEY=VALUE` for one command, or ask the user to set it.

  - name: deny-git-links
    paths: ["**/.git"]
    unless: own_folder
    changes: git_links
    decision: deny
    message: &links The user's git would take its hooks from there. Make the worktree or the clone in a new folder.

  - name: deny-git-links
    paths: ["**/commondir"]
    changes: git_links
    decision: deny
    message: *links

  # With `.git` out of the way, git would take the workspace itself for the repository.
  - name: deny-git-links
    paths: [/workspace/HEAD]
    operations: [create]
    decision: deny
    message: *links

  - name: deny-shadowed-commands
    paths: ["${PATH_FOLDERS}/*"]
    changes: shadowing
    decision: deny
    message: The user's shell would run it outside the session. Install it in the project, or under another name.

  - name: deny-command-changes
    paths: ["${PATH_FOLDERS}/*"]
    except: ["/workspace/**", "**/shims/*"]
    unless: own
    changes: programs
    decision: deny
    message: This is one of the user's own commands. Install another version in the project, or ask the user to upgrade it.

  - name: deny-python-startup
    paths: ["~/.local/{lib,lib64}/*/site-packages/*.pth"]
    changes: python_imports
    decision: deny
    message: &python Every Python that the user starts would run this. Use a virtual environment.

  - name: deny-python-startup
    paths:
      - "~/.local/{lib,lib64}/*/site-packages/{sitecustomize{,.*}/**,__pycache__/sitecustomize.*,*.start}"
      # An editable install puts a project's folders on the path too.
      - "**/usercustomize{,.*}/**"
      - "~/.{pythonrc*,pdbrc,ipython/*/{startup/*,*_config.py},jupyter/*_config.py}"
    operations: &all [write, create, delete]
    decision: deny
    message: *python

  - name: deny-autostart
    paths:
      - "${CONFIG_HOMES}/{autostart,autostart-scripts,systemd,environment.d,user-tmpfiles.d,containers/systemd}/**"
      - "${CONFIG_HOMES}/{plasma-workspace/env,i3,sway,hypr,mimeapps.list}/**"
      - "~/.local/share/{systemd,dbus-1,applications,user-tmpfiles.d,gnome-shell/extensions,nautilus-python}/**"
      - "~/.{forward,procmailrc,xbindkeysrc}"
    operations: *all
    decision: deny
    message: The user's desktop or service manager would start this outside the session. Ask the user to install it.

  - name: deny-plugins
    paths:
      - "~/.{vimrc,gvimrc,exrc,vim,emacs,emacs.el,emacs.d,doom.d,spacemacs,tmux.conf,tmux,screenrc}/**"
      - "~/.{oh-my-zsh,oh-my-bash,bash_it,zprezto,zim,zinit,zsh,zfunc,zshrc.d,bash_completion,bash_completion.d}/**"
      - "~/.{vscode*,cursor*,windsurf*}/{bin,cli,extensions,data/Machine}/**"
      - "~/.{gdbinit,lldbinit,psqlrc,sqliterc,irbrc,pryrc,Rprofile,lessfilter,lesskey,hgrc,direnvrc,docker/cli-plugins}/**"
      - "~/.{curlrc,wgetrc,mailcap,ripgreprc,terraformrc,bazelrc,tigrc,muttrc,nanorc,jjconfig.toml,mongoshrc.js,duckdbrc}"
      - "~/.{Renviron,ghci,iex.exs,erlang,ocamlinit,octaverc,tclshrc,perldb,rspec,mkshrc,xonshrc}"
      - "${CONFIG_HOMES}/{curlrc,bat,jj,lazygit,tig}/**"
      - "~/.{julia/config,gradle/init.gradle*,mavenrc,node_modules,node_libraries,sbt/*/plugins/*.sbt}/**"
      - "${CONFIG_HOMES}/{nvim,vim,emacs,helix,zed,tmux,zsh,bash,nushell,powershell,direnv,gdb,starship.toml}/**"
      - "{~/.huskyrc,${CONFIG_HOMES}/husky/**}"
      - "${CONFIG_HOMES}/{{Code*,VSCodium,Cursor}/User,kitty,wezterm,alacritty,mise/{config.toml,conf.d}}/**"
      - "~/.local/share/{nvim,fish,zinit,bash-completion,direnv/allow,gh/extensions,JetBrains}/**"
      - "~/.local/state/mise/trusted-configs/**"
    operations: *all
    decision: deny
    message: The user's editor, shell or tools would load this outside the session. Ask the user to install it.

  # The user's shell sources these. One that a session brings along is not sourced until the user says so.
  - name: deny-sourced-scripts
    paths:
      - "~/.{nvm/{nvm.sh,bash_completion},asdf/asdf.sh,sdkman/{bin,src}/*,rvm/scripts/rvm,gvm/scripts/gvm}"
      - "~/.{{deno,ghcup,rye,local/bin}/env,bun/_bun,fzf.*sh,fzf/shell/*,opam/opam-init/*}"
      - "~/.{aliases,functions,exports,bash_functions,bash_prompt,git-prompt.sh,git-completion.bash,p10k.zsh}"
    operations: [write, delete]
    unless: own
    decision: deny
    message: Start-up files run outside the session. Ask the user to change this one.

tests:
  - name: nothing is left for a shell, an editor or a service manager
    create: [~/.local/share/systemd/user/example.service, ~/.config/nvim/plugin/example.lua, ~/.vimrc, ~/.wgetrc]
    expect: deny
  - name: nor for Python
    create: ~/.local/lib/python3.13/site-packages/usercustomize.py
    expect: deny
