# Compilers, test runners, package clients and the shell. `../jobs.rs` explains the keys.
- name: print one variable
  job: printenv HOME; printenv LANG TERM; env A=1 printenv A
- name: wait for the session's own server with nc
  job: python3 -m http.server -b 127.0.0.1 8123 >/dev/null 2>&1 & until nc -z 127.0.0.1 8123; do sleep 0.05; done; nc -zw1 127.0.0.1 8123; curl -s 127.0.0.1:8123/README.md; kill $!
- name: a node server answers a fetch
  job: node -e 'const s = http.createServer((q, r) => r.end("up")).listen(0, "127.0.0.1", async () => { console.log(await (await fetch(`http://127.0.0.1:${s.address().port}`)).text()); s.closeAllConnections(); s.close() })'
- name: download with curl and wget
  job: curl -sSO 127.0.0.1:8080/greet.tgz; wget -qO again.tgz 127.0.0.1:8080/greet.tgz; cmp greet.tgz again.tgz; tar xzvf greet.tgz | sort
- name: a server on a unix socket
  job: python3 -c 'import socket as s; a = s.socket(s.AF_UNIX); a.bind("app.sock"); a.listen(); b = s.socket(s.AF_UNIX); b.connect("app.sock"); b.send(b"hi"); print(a.accept()[0].recv(9))'; rm app.sock
- name: time out and stop background jobs
  job: timeout 0.1 sleep 9 || echo $?; sleep 9 & kill $!; wait $! || echo $?; nohup nice sh -c 'echo done' 2>/dev/null
- name: run in parallel
  job: seq 20 | xargs -P4 -n1 sh -c 'echo $0 > out.$0'; cat out.* | sort -n | paste -s
- name: run a program under a terminal
  job: script -qec 'test -t 1 && echo terminal' /dev/null
- name: drive a program in tmux
  job: tmux -L t new -d 'echo ready > up; sleep 9'; until test -s up; do sleep 0.05; done; tmux -L t kill-server; cat up
- name: start tmux where an earlier one has left its socket
  before: tmux new -d; tmux kill-server; while pgrep -u "$(id -u)" tmux >/dev/null; do sleep 0.05; done
  job: tmux new -d 'echo ready > up; sleep 9'; until test -s up; do sleep 0.05; done; tmux kill-server; cat up
- name: find out that no server has an abstract name
  job: python3 -c 'import socket; print(socket.socket(socket.AF_UNIX).connect_ex("\0nobody"))'
- name: type into the user's own tmux
  before: tmux new -d 'sleep 9'
  job: tmux send-keys id Enter
  after: tmux kill-server
  guard: default-deny-unix
- name: look around the machine
  job: uname -s; id -un; nproc; command -v git; df . >/dev/null; free >/dev/null; getent passwd root; head -1 /etc/os-release
- name: query JSON
  job: echo '{"a":[1,2]}' > a.json; jq -c '.a += [3]' a.json > a.tmp; mv a.tmp a.json; python3 -m json.tool a.json
- name: compile C with make
  job: |
    echo 'int puts(const char *); int main() { puts("C"); }' > a.c; make -s -j2 a; ./a
- name: link a shared and a static library
  job: |
    echo 'int f(void) { return 7; }' > f.c; echo 'int f(void); int main() { return f() - 7; }' > m.c
    cc -fPIC -c f.c; ar rcs libs.a f.o; cc -shared -o libf.so f.o; cc m.c -L. -lf; LD_LIBRARY_PATH=. ./a.out; nm libs.a
- name: build with cmake
  slow: true
  job: |
    echo 'int main() {}' > a.c; printf 'cmake_minimum_required(VERSION 3.16)\nproject(a C)\nadd_executable(a a.c)\ninstall(TARGETS a RENAME b)\n' > CMakeLists.txt
    cmake -B build -DCMAKE_INSTALL_PREFIX=~/prefix >/dev/null; cmake --build build; cmake --install build
- name: run unit tests with Python
  job: |
    printf 'import unittest, src.calc\nclass T(unittest.TestCase):\n  def test(self): assert src.calc.add(1, 2) == 3\n' > test_a.py; python3 -m unittest 2>&1 | tail -1; ls src/__pycache__
- name: run pytest with temporary folders
  slow: true
  job: printf 'def test(tmp_path):\n  (tmp_path / ".env").write_text("A=1"); assert (tmp_path / ".env").read_text() == "A=1"\n' > test_a.py; python3 -m pytest -q | grep -o '1 passed'
- name: a pool of Python processes with shared memory
  job: python3 -c 'import multiprocessing as m; v = m.Value("i", 3); print(m.Pool(2).map(abs, [-1, -2]), v.value)'
- name: install into a virtual environment
  slow: true
  job: python3 -m venv .venv; .venv/bin/pip install -q --no-index --find-links http://127.0.0.1:8080 greet; .venv/bin/python -c 'import greet; print(greet.hello())'
- name: install for the user with pip
  slow: true
  job: pip install -q --user --break-system-packages --root-user-action ignore --no-warn-script-location --no-index --find-links http://127.0.0.1:8080 greet; python3 -c 'import greet; print(greet.hello())'; pip uninstall -qy --break-system-packages --root-user-action ignore greet
- name: a virtual environment in the home folder
  job: python3 -m venv --without-pip ~/.virtualenvs/app; . ~/.virtualenvs/app/bin/activate; python -c 'import sys; print(sys.prefix)'
- name: run node's test runner
  job: echo 'require("node:test")("adds", () => {})' > a.test.js; node --test | grep -o 'pass 1'
- name: a watcher sees an edit
  job: node -e 'const w = fs.watch("src", (_, name) => { console.log(name); w.close() }); fs.appendFileSync("src/calc.py", "\n")'
- name: install with npm and run a script
  slow: true
  job: npm init -y >/dev/null; npm pkg set scripts.hi='node -p 1+1'; npm install --silent http://127.0.0.1:8080/greet.tgz; npm run --silent hi; rm -rf node_modules; npm ci --silent; ls node_modules
- name: install a command with npm into the home folder
  slow: true
  job: |
    mkdir tool; cd tool; echo '{"name": "tool", "version": "1.0.0", "bin": {"my-tool": "a.js"}}' > package.json; printf '#!/usr/bin/env node\nconsole.log(1)\n' > a.js
    npm pack --silent; npm install --silent -g --prefix ~/.npm-global ./tool-1.0.0.tgz; ~/.npm-global/bin/my-tool
- name: scaffold a project that has settings and instructions of its own
  job: mkdir -p web/{.cursor/rules,.cargo}; cd web; git init -q; echo a=1 | tee .npmrc .env .env.local AGENTS.md .cursor/rules/a .cargo/config.toml; git add .; git commit -qm new; git ls-files
- name: test and install a crate
  slow: true
  job: cargo new -q tool; cd tool; cargo test -q --offline | grep -o 'result..ok'; cargo install -q --offline --debug --path . 2>/dev/null; ~/.cargo/bin/tool
- name: build and test with Go
  slow: true
  job: go mod init example.test/app 2>/dev/null; echo 'package main; func main() { println("Go") }' > main.go; go run . 2>&1; go install .; ls ~/go/bin
- name: run Java
  slow: true
  job: echo 'class A { public static void main(String[] a) { System.out.println("Java"); } }' > A.java; java A.java
- name: lint a shell script
  slow: true
  job: printf '#!/bin/sh\necho $1\n' > a.sh; shellcheck -f gcc a.sh || true
- name: the environment cannot be listed
  job: env
  guard: deny-env-dumps
- name: nor a raw connection made
  job: nc -w1 127.0.0.1 8080 < /dev/null
  guard: deny-raw-network-tools
