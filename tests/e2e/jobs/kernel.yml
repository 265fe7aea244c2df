# Debuggers, servers, other users and the system. `../jobs.rs` explains the keys.
- name: trace a command
  job: strace -f -qq -e trace=openat -o /tmp/calls cat README.md; grep -c README.md /tmp/calls
- name: debug a crash
  before: echo 'int main(void) { return *(volatile int *) 0; }' > a.c; cc -g a.c
  job: gdb -q -nx -batch -ex run -ex bt ./a.out 2> /dev/null | grep -o 'main () at a.c:1' | uniq
- name: attach a debugger to a running server
  job: |
    sleep 100 & until grep -q sleep /proc/$!/comm; do :; done
    gdb -q -nx -batch -p $! -ex bt 2> /dev/null | grep -om1 clock_nanosleep | uniq; kill $!
- name: check for leaks with AddressSanitizer
  before: echo 'void *malloc(unsigned long); int main(void) { return !malloc(7); }' > a.c; cc -fsanitize=address a.c
  job: "! ./a.out 2> /tmp/report; grep SUMMARY /tmp/report"
- name: hold a key in ssh-agent
  job: eval "$(ssh-agent -s)" > /dev/null; ssh-keygen -qt ed25519 -N '' -f /tmp/key; ssh-add -q /tmp/key; ssh-add -l | wc -l; kill $SSH_AGENT_PID
- name: list processes
  job: ps aux > /dev/null; lsns > /dev/null; pgrep -c -x nothing || psql --version
- name: find who listens on a port
  job: python3 -m http.server -b 127.0.0.1 8126 >/dev/null 2>&1 & until ss -ltnp | grep -o "pid=$!" >/dev/null; do sleep 0.05; done; kill $!; wait; echo found
- name: end a process by its name
  job: sleep 987 & until grep -q 987 /proc/$!/cmdline; do :; done; pkill -P $$ -x sleep; wait $! || echo $?
- name: lower a job's priority and limits
  job: sleep 50 & renice -n 19 $! >/dev/null; prlimit -p $! -n100; grep 'open files' /proc/$!/limits; kill $!; wait
- name: ping
  only: root
  job: ping -c1 -q 127.0.0.1 | grep -o '1 received'
- name: serve port 443 with nginx, whose workers are another user
  only: root
  before: |
    mkdir /tmp/www; echo page > /tmp/www/index.html
    paths=$(for it in client_body proxy fastcgi uwsgi scgi; do echo "${it}_temp_path /tmp/www/$it;"; done)
    echo "daemon off; user www-data; pid /tmp/pid; events {} http { $paths access_log /tmp/log; server { listen 443; root /tmp/www; } }" > /tmp/conf
  job: |
    nginx -e /tmp/errors -c /tmp/conf & until curl -s http://127.0.0.1:443; do sleep 0.05; done
    ps -o user= --ppid $!; kill -QUIT $!; wait; cat /tmp/errors
- name: a system install names the preset that allows it
  only: root
  job: install /bin/true /usr/local/bin/tool; rm /usr/local/bin/tool
  guard: default-deny-files
- name: make install
  only: root
  options: --policy agent-disposable
  before: printf 'install:\n\tinstall -D /bin/echo /usr/local/bin/tool\n\tmkdir -p /opt/tool /srv/tool /run/tool\n' > Makefile
  job: make install; tool installed
- name: su and sudo
  only: root
  options: --policy agent-disposable
  before: pwconv; echo "127.0.0.1 $(hostname)" >> /etc/hosts
  job: su - dev -c 'id -un; pwd'; sudo -u dev id -un; sudo id -un
- name: pip and npm into the system
  only: root
  slow: true
  options: --policy agent-disposable
  job: |
    pip install -q --break-system-packages --root-user-action ignore --no-index /srv/www/greet-1.0-py3-none-any.whl
    npm install -g --silent --offline /srv/www/greet.tgz; python3 -c 'import greet; print(greet.hello())'; ls $(npm root -g)/greet
  after: pip uninstall -qy --break-system-packages --root-user-action ignore greet
- name: apt-get install, whose downloader is another user
  only: root
  slow: true
  options: --policy agent-disposable
  before: |
    mkdir -p d/DEBIAN d/usr/bin; install /bin/echo d/usr/bin/hello-job
    printf 'Package: hello-job\nVersion: 1\nArchitecture: all\nMaintainer: a\nDescription: b\n' > d/DEBIAN/control
    dpkg-deb -b d /srv/www/a.deb > /dev/null; (cd /srv/www; dpkg-scanpackages . > Packages 2> /dev/null)
    rm -rf /etc/apt/sources.list.d/* /etc/apt/apt.conf.d/*; echo 'deb [trusted=yes] http://127.0.0.1:8080 ./' > /etc/apt/sources.list
    export PATH=$PATH:/sbin
  job: apt-get update -qq; apt-get install -y -qq hello-job > /dev/null; hello-job installed
- name: start PostgreSQL and query it
  only: root
  slow: true
  options: --policy agent-disposable
  before: export PATH=$PATH:/sbin
  job: service postgresql start; cd /tmp; su postgres -c "psql -Atc 'select current_user'"; service postgresql stop
- name: render a page in headless Chromium
  slow: true
  before: echo '<body><script>document.write(6 * 7)</script>' > page.html
  job: chromium --headless --no-sandbox --user-data-dir=/tmp/profile --dump-dom file://$PWD/page.html 2> /dev/null | grep -o '>42'
- name: take a screenshot with Chromium's own profile
  slow: true
  before: echo '<h1>Title</h1>' > page.html
  job: chromium --headless --no-sandbox --screenshot=shot.png file://$PWD/page.html > /dev/null 2>&1; head -c4 shot.png | tail -c3
