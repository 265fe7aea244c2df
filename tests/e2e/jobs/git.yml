# Version control. `../jobs.rs` explains the keys.
- name: status and commit from a subfolder
  before: cd src
  job: echo '# more' >> calc.py; echo new > ../top; git status --short; git add -A; git commit -qm sub; git log --oneline
- name: commit in a linked worktree
  before: git worktree add -q ../feature; cd ../feature/src
  job: echo '# more' >> calc.py; git commit -qam linked; git stash list; git log --oneline; git gc -q
- name: commit in a worktree that a tool keeps in the home folder
  before: git worktree add -q ~/.cursor/worktrees/app/fix; cd ~/.cursor/worktrees/app/fix
  job: cat README.md; echo more >> README.md; git commit -qam hidden; git log --oneline
- name: commit in a worktree of a bare repository
  before: git clone -q --bare . ../app.git; git -C ../app.git worktree add -q ../tree main; cd ../tree
  job: echo more >> README.md; git commit -qam bare; git config user.name Other; git log --oneline
- name: commit inside a submodule
  before: git submodule -q add /srv/www/repo.git lib; git commit -qm lib; cd lib
  job: echo new > file; git add file; git commit -qm inner; git log -1 --format=%s
- name: make a worktree in an agent's folder and work in it
  job: |
    mkdir -p .claude/worktrees; git worktree add -q .claude/worktrees/fix; cd .claude/worktrees/fix
    echo more >> README.md; echo new > file; git add .; git commit -qm fix; git log --oneline
    cd - >/dev/null; git worktree remove .claude/worktrees/fix
- name: make a worktree beside the project
  job: git worktree add -q ../feature; cd ../feature; echo more >> README.md; git commit -qam beside; git log --oneline; cd ../app; git worktree remove ../feature
- name: make a worktree in the temporary folder
  job: git worktree add -q /tmp/tree; echo more >> /tmp/tree/README.md; git -C /tmp/tree commit -qam there; git log --all --oneline
- name: clone into the home folder
  job: git clone -q . ~/other; cd ~/other; echo more >> AGENTS.md; git commit -qam other; git log --oneline; cd; rm -rf other
- name: clone, branch and push
  job: git init -q --bare /tmp/origin; git remote add origin /tmp/origin; git checkout -qb topic; git push -qu origin topic; git branch -vv
- name: set the author and an alias
  job: git config user.name Agent; git config --global alias.st 'status -sb'; git config --global --add safe.directory "$PWD"; git st; git config user.name
- name: merge with a conflict
  before: git checkout -qb other; echo theirs > README.md; git commit -qam theirs; git checkout -q main; echo ours > README.md; git commit -qam ours
  job: git merge other || true; git checkout -q --theirs README.md; git commit -qam merged; git log --oneline --graph
- name: squash with an interactive rebase
  job: for n in 1 2; do echo $n >> README.md; git commit -qam $n; done; GIT_SEQUENCE_EDITOR='sed -i 2s/pick/fixup/' git rebase -qi HEAD~2; git log --oneline
- name: switch to a branch that has other instructions
  before: git checkout -qb other; mkdir .claude; echo {} > .claude/settings.json; echo other > AGENTS.md; git add .; git commit -qm other; git checkout -q main
  job: git checkout -q other; cat AGENTS.md; git checkout -q main; cat AGENTS.md; ls -A
- name: stash, reset and clean
  job: echo more >> README.md; mkdir junk; echo x > junk/a; git stash -qu; git stash pop -q; git reset -q --hard; git clean -fd; git status -sb
- name: bisect with a script
  job: for n in 1 2 3 4; do echo $n > n; git add n; git commit -qm $n; done; git bisect start HEAD HEAD~3 >/dev/null; git bisect run sh -c 'test $(cat n) -lt 3' | grep 'first bad'; git bisect reset >/dev/null 2>&1
- name: make a patch and apply it
  job: echo more >> README.md; git commit -qam more; git format-patch -q -1 -o /tmp/p; git reset -q --hard HEAD~; git am -q /tmp/p/*; git log --oneline
- name: unpack an archive of the project inside it
  job: mkdir w; git archive HEAD | tar x -C w; cat w/AGENTS.md; rm -r w
- name: copy the whole project
  job: cp -a . /tmp/copy; mkdir backup; cp -a /tmp/copy backup/; git -C backup/copy status -sb; rm -rf backup
- name: add a submodule and a sparse checkout
  job: git submodule -q add /srv/www/repo.git lib; git commit -qm lib; git sparse-checkout set src; git sparse-checkout disable; ls lib
- name: the user's own hook runs
  before: printf '#!/bin/sh\necho checked\n' | install /dev/stdin .git/hooks/pre-commit
  job: git commit -q --allow-empty -m hooked 2>&1
- name: the user's hooks and included settings in the home folder are used
  before: |
    printf '#!/bin/sh\necho checked\n' | install -D /dev/stdin ~/.config/hooks/pre-commit; git config --global core.hooksPath ~/.config/hooks
    mkdir ~/.work; git config -f ~/.work/identity user.name Worker; git config --global include.path ~/.work/identity
  job: git commit -q --allow-empty -m hooked 2>&1; git log -1 --format=%an
- name: git-lfs installs its hooks and uploads
  job: |
    git lfs install >/dev/null; git lfs track '*.bin' >/dev/null; seq 1000 > a.bin; git add .; git commit -qm big
    git init -q --bare /tmp/origin; git remote add origin file:///tmp/origin; git push -q origin main >/dev/null 2>&1; find /tmp/origin/lfs/objects -type f
- name: remove the repository and begin again
  job: rm -rf .git; git init -q; git add .; git commit -qm again; git log --oneline
- name: a commit in a project that was not added is refused
  before: git clone -q . ../lib
  job: git -C ../lib commit --allow-empty -m more 2>&1
  guard: default-deny-files
- name: a hook is the user's to install
  job: printf '#!/bin/sh\ntrue\n' > .git/hooks/pre-commit
  guard: deny-git-hooks
- name: so is a setting that runs a program
  job: git config core.fsmonitor ./watch
  guard: deny-git-config
- name: also from a linked worktree
  before: git worktree add -q ../feature; cd ../feature
  job: git config core.hooksPath hooks
  guard: deny-git-config
- name: a repository of dotfiles does not make the home folder the workspace
  before: git init -q ~; mkdir ~/loose; echo mine > ~/todo; cd ~/loose
  job: echo more >> ~/todo
  guard: default-deny-files
