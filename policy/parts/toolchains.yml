# Where compilers, version managers and package clients keep their files. parts/guards comes first, and leaves open
# only those hidden entries that are toolchains, caches or the session's own.
version: 1
name: parts/toolchains
description: Grants the toolchains and caches in the home folder, and the files that sessions make there.

file_rules:
  - name: keep-toolchains
    paths: &toolchains
      - "~/.*/**"
      - "~/.{cache,local,npm,cargo,rustup,pyenv,nvm,m2,gradle}/**"
      - "~/{go,sdk,miniconda3,miniforge3,anaconda3,micromamba}/**"
      - "/usr/local/{cargo,rustup,share/.cache}/**"
    # Caches, and what programs note down as they go, do not go to the trash.
    except:
      - "~/.{*history*,*hst*,viminfo*,zcompdump*,local/state/**,config/configstore/**}"
      - "/usr/local/share/.cache/**"
      - "~/.{cache,ccache,npm,node-gyp,pnpm-store,pnpm-state,config/go/telemetry}/**"
      - "{~/.cargo,/usr/local/cargo}/{registry,git,.package-cache*,.global-cache*}/**"
      - "~/{go/pkg,.m2/repository,.gradle/{daemon,native},.bun/install/cache,.yarn/berry,.local/share/pnpm/store}/**"
      - "{~/.*,/usr/local/rustup}/{cache,caches,.cache,downloads,tmp,.tmp}/**"
      - "~/{.conda,.mamba,miniconda3,miniforge3,anaconda3,micromamba}/pkgs/**"
    decision: soft_delete

  - name: allow-toolchains
    paths: *toolchains
    decision: allow

  - name: keep-own-files
    paths: ["~/[!.]*/**"]
    except: ["~/{node_modules,go,sdk,miniconda3,miniforge3,anaconda3,micromamba}/**"]
    only: own
    decision: soft_delete

  - name: allow-own-files
    paths: ["~/*/**"]
    except: ["~/node_modules/**"]
    only: own
    decision: allow

  # As `git worktree add ../feature` does. The new folder is then the session's own.
  - name: allow-new-worktrees
    paths: ["${WORKSPACE_PARENT}/[!.]*"]
    except: ["**/node_modules"]
    programs: ["{/usr,/usr/local}/{bin,lib/git-core,libexec/git-core}/git"]
    operations: [mkdir]
    decision: allow
