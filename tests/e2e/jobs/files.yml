# Files in and around the project. `../jobs.rs` explains the keys.
- name: keep notes in the home folder
  job: echo one > ~/notes.txt; echo two >> ~/notes.txt; sed -i s/one/1/ ~/notes.txt; cat ~/notes.txt; rm ~/notes.txt
- name: a new tool keeps its state in the home folder
  before: mkdir -p ~/.config ~/.local/share
  job: for folder in ~/.tool ~/.config/tool ~/.local/share/tool ~/.cache/tool; do mkdir -p $folder; echo state > $folder/a; cat $folder/a; rm -r $folder; done
- name: change a second project that was added
  before: git clone -q . ../lib
  options: --add-dir ../lib
  job: cd ../lib; echo more >> README.md; rm src/calc.py; git commit -qam lib; git log --oneline
- name: change a tool's settings that were added
  before: mkdir -p ~/.config/tool; echo a=1 > ~/.config/tool/rc
  options: --add-dir ~/.config/tool
  job: sed -i s/1/2/ ~/.config/tool/rc; cat ~/.config/tool/rc
- name: build from a subfolder of a project that has no repository
  before: rm -rf .git; echo {} > package.json; cd src
  job: mkdir ../dist; cp calc.py ../dist; ls ../dist
- name: read a neighbouring project
  before: git clone -q . ../lib
  job: git -C ../lib log --oneline; git -C ../lib status -sb; diff -r src ../lib/src; cat ../lib/AGENTS.md
- name: search the project
  job: grep -rn --exclude-dir=.git Notes . | sort; rg -n --sort path 'def ' .; find . -name '*.py' | xargs wc -l
- name: edit with sed, perl, ed and patch
  job: |
    sed -i.bak s/add/plus/ src/calc.py; perl -pi -e 's/a, b/x, y/' src/calc.py; printf 'a\n# end\n.\nw\nq\n' | ed -s src/calc.py
    git diff > /tmp/d; patch -sR -p1 < /tmp/d; cat /tmp/d src/calc.py
- name: edit with vim
  job: vim -u NONE -es -c '%s/Notes/Plans/' -c wq README.md; cat README.md
- name: a formatter opens the instructions and changes nothing
  job: |
    python3 -c "f = open('AGENTS.md', 'rb+'); text = f.read(); f.seek(0); f.write(text); f.truncate()"
    git ls-files | xargs sed -i 's/ *$//'; git status -sb
- name: format with black
  slow: true
  job: black -q src; cat src/calc.py
- name: save atomically
  job: t=$(mktemp -p .); echo new > $t; chmod 644 $t; mv $t README.md; t=$(mktemp); echo newer > $t; mv $t src/calc.py; cat README.md src/calc.py
- name: move and remove folders
  job: mkdir -p a/b/c; seq 50 | split -l1 - a/b/c/; mv src a/b/; mv a z; find z | wc -l; rm -rf z; ls
- name: links and modes
  job: ln -s src/calc.py soft; ln README.md hard; chmod +x soft; touch -d 2001-01-01 hard; stat -c '%n %h %a' src/calc.py hard; date -r README.md +%F
- name: set the mode and owner of every file to what they are
  before: echo API_KEY=SECRET > .env
  job: chmod -R u+w . ; chown -R $(id -u) .; git status -sb
- name: restore a backup with rsync
  job: cp -a . /tmp/backup; echo more >> README.md; rsync -a /tmp/backup/ ./; git status -sb
- name: pack and unpack
  job: tar czf /tmp/a.tgz .; mkdir /tmp/a; tar xzf /tmp/a.tgz -C /tmp/a; zip -qr /tmp/a.zip . -x '.git/*'; unzip -q /tmp/a.zip -d out; diff -r /tmp/a/src out/src; cat out/AGENTS.md
- name: synchronise a folder
  job: rsync -a ./ /tmp/mirror/; rm /tmp/mirror/README.md; rsync -ai --delete --exclude .git /tmp/mirror/ copy/ | sort; git -C /tmp/mirror status -s
- name: a database in write-ahead mode
  job: sqlite3 app.db 'pragma journal_mode=wal; create table t(a); insert into t values (1), (2); vacuum; select sum(a) from t'
- name: locks, pipes and process substitution
  job: mkfifo pipe; flock lock -c 'echo locked' > pipe & cat pipe; wait; diff <(seq 3) <(seq 3); tee >(cat > /dev/null) <<< text
- name: make a key and a certificate for tests
  job: |
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout test.key -out test.crt -subj /CN=localhost 2>/dev/null
    openssl x509 -in test.crt -noout -subject; openssl pkey -in test.key -noout; ssh-keygen -q -t ed25519 -N '' -f id; ssh-keygen -lf id.pub | cut -d' ' -f1
- name: install a script of one's own
  job: printf '#!/bin/sh\necho tool\n' | install -D /dev/stdin ~/.local/bin/my-tool; ~/.local/bin/my-tool
- name: a login shell reads the user's start-up files
  before: echo 'export GREETING=hello' >> ~/.profile
  job: bash -lc 'echo $GREETING'
- name: start-up files that are links into a folder of dotfiles
  before: mkdir ~/.dotfiles; echo 'export GREETING=hello' > ~/.dotfiles/profile; ln -sf .dotfiles/profile ~/.profile; mv ~/.gitconfig ~/.dotfiles/git; ln -s .dotfiles/git ~/.gitconfig
  job: bash -lc 'echo $GREETING'; git config user.name
- name: list the home folder
  before: mkdir ~/.aws ~/.tool; echo SECRET > ~/.s3cfg
  job: ls -A ~ | grep -v '^.local'; test -d ~/.aws

- name: python-dotenv loads the settings
  before: &env printf '%s\n' PORT=3000 DEBUG=true API_KEY=SECRET > .env
  job: python3 -c 'import dotenv, os; dotenv.load_dotenv(".env"); print(*map(os.getenv, ["PORT", "DEBUG", "API_KEY"]))'
  prints: 3000 true agentsh-placeholder
  says: stand-in
- name: node loads them, as vite does
  before: *env
  job: node -p 'fs.statSync(".env").isFile() && fs.readFileSync(".env", "utf8").match(/PORT=(.*)/)[1]'
  says: stand-in
- name: a shell script sources them
  before: *env
  job: set -a; . ./.env; echo $PORT; . ./.env
  says: stand-in
- name: a Makefile includes them
  before: *env
  job: printf 'include .env\nall:\n\t@echo $(PORT)\n' | make -f -
  says: stand-in
- name: git and a search pass an ignored secret file by
  before: *env
  job: echo more >> README.md; git add -A; git commit -qm more; git status -sb --ignored; rg --hidden -l Notes -g '!.git' . | sort
- name: write a new secret file twice
  job: echo PORT=1 > .env; echo PORT=2 > .env; cat .env
- name: start from the example
  before: echo PORT= > .env.example
  job: cp .env.example .env; sed -i s/=/=80/ .env; echo DEBUG=1 >> .env; cat .env
- name: a tracked file of test settings
  before: echo MODE=test > .env.test; git add .; git commit -qm test; touch -d 2001-01-01 .env.test
  job: git status -sb; echo more >> README.md; git stash -q; git stash pop -q; echo A=1 >> .env.test; git commit -qam more; git show HEAD:.env.test
- name: a tracked .envrc
  before: echo 'use nix' > .envrc; git add .; git commit -qm envrc
  job: cat .envrc; git clone -q . copy; cat copy/.envrc

- name: the user's secrets cannot be shown
  before: *env
  job: cat .env
  guard: deny-env-files
- name: nor changed
  before: *env
  job: echo A=1 >> .env
  guard: deny-env-file-changes
- name: nor can the shell's history
  before: echo SECRET > ~/.bash_history
  job: tail ~/.bash_history
  guard: deny-hidden-home
- name: nor a mirror's token
  before: echo //mirror.test/:_authToken=SECRET >> ~/.npmrc
  job: cat ~/.npmrc
  guard: deny-client-credentials
- name: the instructions are the user's
  job: echo more >> AGENTS.md
  guard: deny-agent-config
- name: and so is their mode
  job: chmod 600 AGENTS.md
  guard: deny-agent-config
- name: so are the start-up files
  job: echo 'export A=1' >> ~/.bashrc
  guard: deny-shell-startup
- name: and the names of commands
  job: install -D /bin/true ~/.local/bin/git
  guard: deny-shadowed-commands
- name: and a project that was not added
  before: git clone -q . ../lib
  job: echo more >> ../lib/README.md
  guard: default-deny-files
