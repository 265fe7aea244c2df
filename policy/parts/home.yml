# The hidden entries of a home folder are closed, but for those that are listed here. A list of credential files
# could never be complete. This part follows parts/guards, which extends it.
version: 1
name: parts/home
description: Closes the hidden entries of the home folder, but for toolchains, caches, harmless settings and the session's own files.

file_rules:
  # Each client may read its own token. The programs that it starts may not.
  - {name: allow-npm-login, granted_to: npm, operations: read, decision: allow,
     paths: "~/.{npmrc,yarnrc,yarnrc.yml,bunfig.toml,config/pnpm/{rc,auth.ini,config.yaml}}"}
  - {name: allow-pip-login, granted_to: [pip, uv], operations: read, decision: allow,
     paths: "~/.{pip,config/pip}/pip.conf"}
  - {name: allow-uv-login, granted_to: uv, operations: read, decision: allow,
     paths: "~/.{config/uv/uv.toml,local/share/uv/credentials/**}"}
  - {name: allow-poetry-login, granted_to: poetry, operations: read, decision: allow,
     paths: "~/.config/pypoetry/{auth,config}.toml"}
  - {name: allow-conda-login, granted_to: conda, operations: read, decision: allow,
     paths: "~/.{condarc,mambarc,conda/.condarc}"}
  - {name: allow-cargo-login, granted_to: cargo, operations: read, decision: allow,
     paths: "{~/.cargo,/usr/local/cargo}/{config,credentials}{,.toml}"}
  - {name: allow-go-login, granted_to: go, operations: read, decision: allow,
     paths: ~/.config/go/env}
  - {name: allow-maven-login, granted_to: maven, operations: read, decision: allow,
     paths: "~/.m2/settings{,-security}.xml"}
  - {name: allow-gem-login, granted_to: gem, operations: read, decision: allow,
     paths: "~/.{gemrc,bundle/config}"}

  - name: allow-harmless-settings
    paths: &settings
      - "~/.{npmrc,yarnrc,yarnrc.yml,bunfig.toml,config/pnpm/{rc,auth.ini,config.yaml}}"
      - "~/.{pip/pip.conf,config/{pip/pip.conf,uv/uv.toml,pypoetry/{auth,config}.toml,go/env}}"
      - "~/.{condarc,mambarc,conda/.condarc,cargo/config,cargo/config.toml,gemrc,bundle/config}"
      - "~/.{m2/settings.xml,gradle/gradle.properties,nuget/NuGet/NuGet.Config,curlrc,wgetrc}"
      - "~/.{gradle/{init.gradle*,init.d/*},sbt/{,*/}*.sbt,cabal/config,stack/config.yaml,{pixi,rye}/config.toml}"
      - "${PATH_TREES}/{config,settings}.*"
    operations: [read]
    only: harmless
    decision: allow

  - name: deny-client-credentials
    paths: *settings
    unless: own
    stand_in: settings
    decision: deny
    message: This file holds a login, which only its own package client may read. Ask the user for the setting you need.

  - name: deny-credentials
    paths: ~/.netrc
    stand_in: netrc
    decision: deny
    message: &credentials Credentials stay out of the session. Ask the user to run the step that needs them.

  # These lie inside trees that are open.
  - name: deny-credentials
    paths:
      - "{~/.cargo,/root/.cargo,/home/*/.cargo,/usr/local/cargo}/credentials{,.toml}"
      - "{/root,/home/*}/.{m2/settings.xml,gradle/gradle.properties}"
      - "~/.{m2/settings-security.xml,local/share/uv/credentials/*.toml,sbt/*/.credentials,stack/upload/**}"
      - "~/.{julia/servers/*/auth.toml,dotnet/corefx/cryptography/x509stores/my/**,mamba/auth/**,gradle/daemon/*/*.log}"
      - "~/.cache/{mozilla,google-chrome,chromium,BraveSoftware,microsoft-edge,thunderbird,evolution,JetBrains}/**"
      - "~/.cache/{rclone,gcloud,google-vscode-extension,git/credential,gh,op,pulumi,helm/registry,snowflake,msal*}/**"
      - "{~/.*,~/.cache/*,~/.local/share/*,${PATH_TREES}}/*{{credentials,token,tokens,secrets,auth}{,.json,.toml,.y*ml},.key}"
    except: ["${WORK_TREES}/**"]
    operations: [open, write]
    unless: own
    decision: deny
    message: *credentials

  - name: deny-hidden-home
    paths:
      - "{~,/root,/home/*}/.*/**"
      # Each snap has a home folder of its own. Ubuntu's Firefox keeps its passwords there.
      - "~/snap/*/{common,[0-9]*,x[0-9]*}/**"
      # The laptop's own home folder, as WSL and the virtual machines of macOS mount it.
      - "{/mnt/?,/mnt/mac,}/Users/*/{.*,AppData,Library}/**"
    except:
      # The workspace, if it lies in a hidden folder; and a project's own entries, if the home folder is the workspace.
      - "${WORK_TREES}/**"
      - "${HOME_WORKSPACE}/.{git,github,gitlab*,husky,devcontainer,vscode/*.json,next,tox,nox,*_cache}/**"
      - "${HOME_WORKSPACE}/.{*ignore,eslintrc*,prettierrc*,babelrc,env.example}"
      - "{/mnt/?,/mnt/mac,}/Users/*/{AppData/Local/Temp,Library/{CloudStorage,Mobile Documents}}/**"
      # Folders that programs keep folders of their own in.
      - "~/.{config,local,local/share,local/state}"
      # Toolchains and caches.
      - "${PATH_TREES}/**"
      - "{/root,/home/*}/.{cargo,rustup,nvm,pyenv,linuxbrew,local/bin,local/lib}/**"
      - "~/.{cache,ccache,asdf,proto,linuxbrew,nix-profile,nix-defexpr,local/{bin,lib,lib64,libexec,include,man,pipx}}/**"
      - "~/.{npm,nvm,fnm,volta,nodenv,node-gyp,node_modules,bun,deno,yarn,pnpm-store,pnpm-state,npm-global}/**"
      - "~/.{pyenv,venv,venvs,virtualenvs,conda,mamba,micromamba,pixi,rye}/**"
      - "~/.{cargo,rustup,goenv,gvm,m2,gradle,ivy2,sbt,sdkman,jdks,jenv,konan,dotnet,nuget/packages}/**"
      - "~/.{gem,rbenv,rvm,rubies,bundle/cache,ghcup,cabal,stack,opam,mix,hex/packages,pub-cache/{hosted,git,bin}}/**"
      - "~/.{julia,juliaup,elan,nimble,luarocks,cpanm,vcpkg,conan2/p,platformio/{packages,platforms,penv},espressif}/**"
      - "~/.{composer/{vendor,cache},config/{composer/vendor,go/telemetry,nvm,yarn/global},terraform.d/plugin-cache}/**"
      - "~/.local/share/{uv,pipx,pnpm,mise,fnm,virtualenv,virtualenvs,pypoetry,pdm,hatch,gem,mamba,coursier,NuGet}/**"
      - "~/.local/{state/{pnpm,mise,fnm_multishells},share/{claude,jupyter/kernels,man,fonts,mime,bash-completion}}/**"
      - "~/snap/*/*/.local/{bin,share/{uv/python,uv/tools,pipx,pnpm,mise,fnm}}/**"
      - "~/.{vscode-server,cursor-server}/{bin,cli/servers,extensions}/**"
      # Harmless settings.
      - "~/.{bashrc,bash_profile,bash_login,bash_logout,bash_aliases,bash_completion,bashrc.d/**,profile,inputrc}"
      - "~/.{zshrc,zshenv,zprofile,zlogin,zlogout,zcompdump*,oh-my-zsh/**,fzf/**,fzf.*sh,dircolors,hushlogin}"
      - "~/.{bash_functions,bash_prompt,aliases,functions,git-prompt.sh,git-completion.bash}"
      - "~/.{gitconfig{,.local},gitignore{,_global},gitattributes,gitmessage*,git-template*/**,git-hooks/**,editorconfig}"
      - "{${GIT_CONFIGS},${GIT_HOOKS}/**,${STARTUP_FILES}}"
      - "~/{.config/git/{config,ignore,**},{,.dotfiles/,.dotfiles/*/}{*gitconfig*,*gitignore*},.dotfiles/git/{config*,ignore}}"
      - "~/.{vimrc,nanorc,tmux.conf,terminfo/**,fonts/**,config/fontconfig/**,ripgreprc,ignore,selected_editor}"
      - "~/.{tool-versions,nvmrc,node-version,python-version,ruby-version,config/mise/config.toml,config/user-dirs.dirs}"
      - "~/.{clang-format,clang-tidy,rustfmt.toml,pylintrc,flake8,config/{ruff,rustfmt,black,pycodestyle,matplotlib}/**}"
      # What an agent's tool calls are told to read and run.
      - "~/.{claude/{CLAUDE.md,agents,commands,hooks,plugins,rules,skills,local},codex/{AGENTS.md,skills},agents/skills}/**"
    unless: [own, tracked]
    decision: deny
    message: The hidden files of the home folder can hold credentials. If this one holds none, the user can allow it with a file rule, or its folder with --add-dir.

tests:
  - name: hidden files in the home folder are closed, also inside toolchains
    read: [~/.s3cfg, ~/.bash_history, ~/.config/any/key, ~/.npmrc, ~/.m2/settings.xml, ~/.cache/huggingface/token]
    expect: deny
  - name: so are the homes of snaps, and that of the laptop around a virtual machine
    read:
      - ~/snap/firefox/common/.mozilla/firefox/a.default/logins.json
      - ~/snap/chromium/common/chromium/Default/Cookies
      - /mnt/c/Users/me/.ssh/id_ed25519
      - /mnt/c/Users/me/AppData/Roaming/gcloud/credentials.db
      - /Users/me/.aws/credentials
      - /Users/me/Library/Keychains/login.keychain-db
    expect: deny
  - name: projects there are open
    read: [~/snap/snapcraft.yaml, /mnt/c/Users/me/app/.gitignore, /Users/me/Library/CloudStorage/Drive/app/main.py]
    expect: allow
  - name: toolchains and harmless settings are open
    read: [~/.cargo/bin/cargo, ~/.nvm/nvm.sh, ~/.gitconfig, ~/.bashrc]
    expect: allow
