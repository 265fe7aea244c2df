# What programs expect to be able to write, wherever they run.
version: 1
name: parts/scratch
description: Grants temporary folders, harmless devices and the session's own terminals.

file_rules:
  - name: allow-devices
    paths: ["/dev/{null,zero,full,random,urandom,tty,ptmx}", "/dev/pts/*"]
    operations: [read, write]
    decision: allow

  - name: allow-own-process
    paths: ["/proc/self/{comm,oom_score_adj,coredump_filter,clear_refs}", "/proc/self/task/*/comm"]
    operations: [read, write]
    decision: allow

  # People leave files of their own here too. The exceptions are tools' caches.
  - name: keep-temp
    paths: ["{/tmp,/var/tmp}/**"]
    except:
      - "{/tmp,/var/tmp}/{claude,go-build,hsperfdata_,jest,metro-,pytest-of-,torchinductor_,tsx-}*/**"
      - "{/tmp,/var/tmp}/*{-cache,-cache-*,_cache}/**"
    decision: soft_delete

  - name: allow-temp
    paths: ["{/tmp,/var/tmp,/dev/shm}/**", "${TMPDIR:-/tmp}/**"]
    decision: allow
