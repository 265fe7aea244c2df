# The tools of particular stacks, some from `scripts/install-job-tools`. `../jobs.rs` explains the keys.
- name: run under the address sanitiser
  slow: true
  job: echo 'int puts(const char *); int main() { puts("clean"); }' | cc -fsanitize=address -xc -; ./a.out
- name: build and install a gem
  slow: true
  job: |
    mkdir lib; echo 'puts "Ruby"' > lib/tool.rb; echo 'Gem::Specification.new("tool", "1.0") { |s| s.summary = s.author = "a"; s.files = ["lib/tool.rb"] }' > tool.gemspec
    gem build -q tool.gemspec >/dev/null 2>&1; gem install --local --user-install --no-document tool-1.0.gem 2>/dev/null; ruby -rtool -e ''
- name: sign with a key ring of the session's own
  slow: true
  job: |
    export GNUPGHOME=$(mktemp -d); gpg -q --batch --passphrase '' --quick-gen-key a@example.test ed25519 2>/dev/null
    gpg -qb README.md; gpg --verify README.md.sig 2>&1 | grep -o 'Good signature'; gpgconf --kill all; while pgrep -x gpg-agent >/dev/null; do sleep 0.05; done
- name: profile a script with py-spy
  slow: true
  before: |
    printf 'import time\ndef busy():\n  open("up", "w"); end = time.time() + 2\n  while time.time() < end: pass\nbusy()\n' > a.py
  job: |
    python3 a.py & until test -e up; do sleep 0.05; done; py-spy dump --pid $! | grep -o busy; wait
    py-spy record -f raw -o profile -- python3 a.py >/tmp/said 2>&1 || test -s profile || cat /tmp/said; grep -om1 busy profile
- name: test a page with Playwright
  slow: true
  before: |
    ln -s /opt/agents/node_modules .
    echo 'module.exports = {use: {launchOptions: {executablePath: "/usr/bin/chromium"}}, timeout: 120000,
      webServer: {command: "python3 -m http.server -b 127.0.0.1 8124", url: "http://127.0.0.1:8124", stderr: "ignore"}}' > playwright.config.js
    echo '<button onclick="this.textContent = 6 * 7">go</button>' > index.html
    echo 'const {test, expect} = require("@playwright/test"); test("clicks", async ({page}) => {
      await page.goto("http://127.0.0.1:8124"); await page.click("button"); await expect(page.locator("button")).toHaveText("42")
      await page.screenshot({path: "shot.png"}) })' > a.spec.js
  job: playwright test | grep -o '1 passed'; test -s shot.png
- name: build with vite, which loads .env
  slow: true
  before: &vite |
    printf '%s\n' VITE_PORT=3000 API_KEY=SECRET > .env; echo '{"type": "module"}' > package.json
    echo '<script type="module" src="/main.js"></script>' > index.html; echo 'console.log("port " + import.meta.env.VITE_PORT)' > main.js
  job: vite build -l error; grep -rho 'port 3000' dist
  says: stand-in
- name: serve with vite, and see an edit
  slow: true
  before: *vite
  job: |
    vite -l error --host 127.0.0.1 --port 8125 & until curl -s 127.0.0.1:8125/main.js | grep -o '"VITE_PORT": "3000"'; do sleep 0.1; done
    echo 'console.log("edited")' >> main.js; until curl -s 127.0.0.1:8125/main.js | grep -o edited; do sleep 0.1; done; kill $!; wait
  says: stand-in
- name: add a package with pnpm
  slow: true
  before: &package echo '{"name":"app", "version":"1.0.0"}' > package.json
  job: pnpm add http://127.0.0.1:8080/greet.tgz >/dev/null; node -p 'require("greet")'; rm -r node_modules; pnpm install --frozen-lockfile >/dev/null; pnpm remove greet >/dev/null
- name: add a package with yarn
  slow: true
  before: *package
  job: yarn -s add http://127.0.0.1:8080/greet.tgz; yarn -s cache dir; node -p 'require("greet")'
- name: make a project with uv
  slow: true
  job: uv init -q --python /usr/bin/python3 tool; cd tool; uv add -q --no-index --find-links http://127.0.0.1:8080 greet; uv run -q --no-sync python -c 'import greet; print(greet.hello())'
- name: run pre-commit's checks
  slow: true
  before: |
    export PYTHONPATH=/opt/agents/python
    echo 'repos: [{repo: local, hooks: [{id: a, name: a, entry: wc, language: system}]}]' > .pre-commit-config.yaml; git add .; git commit -qm hooks
  job: pre-commit run --all-files
- name: install and commit where the user has set husky up
  slow: true
  before: |
    echo '{"scripts": {"prepare": "husky"}}' > package.json; husky; echo 'echo checked' > .husky/pre-commit; git add .; git commit -qm husky
  job: npm install --silent; git commit -q --allow-empty -m next 2>&1
- name: install in a new worktree of such a project
  slow: true
  before: |
    echo '{"scripts": {"prepare": "husky"}}' > package.json; husky; echo 'echo checked' > .husky/pre-commit; git add .; git commit -qm husky
    git worktree add -q ../feature; cd ../feature
  job: npm install --silent; git commit -q --allow-empty -m next 2>&1; ls -A .husky/_
- name: an install succeeds where nobody has set husky up, and says why its hooks are off
  slow: true
  before: |
    echo '{"scripts": {"prepare": "husky"}}' > package.json
  job: npm install --silent > /dev/null; HUSKY=0 npm install --silent; ls
  says: "`HUSKY=0` or `--ignore-scripts` installs without it"
- name: husky's hooks are the user's to change
  slow: true
  before: husky; echo 'echo checked' > .husky/pre-commit
  job: echo true > .husky/pre-commit || echo true > .husky/_/h || echo true > ~/.huskyrc
  guard: deny-git-hooks
- name: run a script with Bundler
  slow: true
  job: echo > Gemfile; b=$(ls /usr/bin/bundle* | head -1); $b install --local >/dev/null 2>&1; $b exec ruby -e 'p 1'
- name: compile and pack a jar
  slow: true
  job: echo 'class A { public static void main(String[] a) { System.out.println(1); } }' > A.java; javac A.java; jar cfe a.jar A A.class; java -jar a.jar; jps >/dev/null
- name: run a PostgreSQL of one's own
  slow: true
  only: user
  before: export PATH=$PATH:$(echo /usr/lib/postgresql/*/bin)
  job: |
    initdb -N -D db >/dev/null 2>&1; pg_ctl -s -D db -l log -o '-k /tmp -p 5544' start
    psql -h 127.0.0.1 -p 5544 postgres -Atc 'select 1'; pg_ctl -s -D db stop; while pgrep -u dev -x postgres >/dev/null; do sleep 0.05; done
