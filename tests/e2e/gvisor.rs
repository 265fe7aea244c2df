//! Real gVisor, which has no seccomp listener, Landlock, pidfd, `openat2` or `process_vm_readv`.
//! Its kernel lasts for one script, so each test is one.

use crate::harness::{Machine, Ran};

/// `dev CMD` runs CMD as an ordinary user.
const START: &str = "set -e; echo 'sandbox: {mode: ptrace}' > /etc/agentsh/config.yml
    dev() { HOME=/home/dev setpriv --reuid dev --regid dev --init-groups \"$@\"; }\n";

#[track_caller]
fn in_gvisor(script: &str) -> Ran {
    Machine::new().gvisor(&format!("{START}{script}"))
}

#[test]
fn run_takes_the_ptrace_mode_refuses_and_undoes() {
    let script = r#"
        chown dev: .; dev sh -c 'echo SECRET > .env; mkdir -p src/deep; seq 3 > src/deep/numbers'
        dev agentsh run --mode ptrace -- bash -c '
            grep -c "TracerPid:.[1-9]" /proc/self/status; cat .env; sudo true
            (umask 077; : > own); find own -printf "%m %u\n"; rm -rf src; test -e src || echo gone
            set -m; sleep 100 & until grep -q libc /proc/$!/maps && grep -q sleep /proc/$!/comm; do :; done
            kill -STOP $!; wait $!; echo $?; kill $!; kill -CONT $!
            while test -e /proc/$!; do sleep 0.01; done; wait $!; echo $?
            python3 -c "import os, pty, threading; pty.openpty(); threading.Thread(target=os.execv, args=(\"/bin/echo\", [\"echo\", \"thread\"])).start()"'
        dev agentsh undo >/dev/null; cat src/deep/numbers
        agentsh run --mode landlock -- echo ran || echo no listener
        echo 'minimum_security_mode: full' > /tmp/strict.yml
        agentsh run --config /tmp/strict.yml -- echo ran || echo too weak"#;
    let ran = in_gvisor(script);
    ran.ok().says("(rule=deny-env-files)").says("(rule=deny-privilege-tools)").says("listener");
    assert_eq!(
        ran.stdout, "1\n600 dev\ngone\n147\n143\nthread\n1\n2\n3\nno listener\ntoo weak\n",
        "{ran:#?}"
    );
}

#[test]
fn the_daemon_and_the_shim_know_their_callers_and_keep_orphans_in_hand() {
    let script = r#"
        echo SECRET > .env; chown dev: .; agentsh server --detach; curl -sS 127.0.0.1:18080/health
        agentsh shim install-shell --bash --force --i-understand-this-modifies-the-host >/dev/null
        dev bash -c 'id -un > /dev/stdout; cat .env || true'
        dev agentsh session list --json | jq -r '.[] | "\(.owner) \(.mode)"'
        dev bash -c '(sleep 0.3; cat .env || echo orphan refused; exec sleep 1234) >out 2>/dev/null &'
        await grep -q refused out; cat out
        dev agentsh exec --timeout 2s -- bash -c '(sleep 4321 &); sleep 100' || echo $?
        pgrep -fx 'sleep 4321' || pgrep -cfx 'sleep 1234'
        python3 -Bc '
from terminal import *
t = Terminal("bash", "--norc"); t.expect("bash-")
t.type("echo t$?y\r"); t.expect("t0y"); print("terminal")'
        kill -KILL $(pgrep -x agentsh); gone() { ! pgrep -fx 'sleep 1234' >/dev/null; }; await gone"#;
    let ran = in_gvisor(script);
    ran.ok().says("(rule=deny-env-files)");
    assert_eq!(ran.stdout, "ok\ndev\n4242 ptrace\norphan refused\n124\n1\nterminal\n", "{ran:#?}");
}

#[test]
fn a_signal_that_meets_a_process_in_a_brokered_call_is_not_lost() {
    // Each child is signalled while it opens its libraries.
    let script = r#"agentsh run -- python3 -Sc '
import subprocess, time
def ended(delay):
    child = subprocess.Popen(["sleep", "20"]); time.sleep(delay); child.terminate()
    return child.wait()
print({ended(step / 1000) for step in range(15)})'"#;
    in_gvisor(script).prints("{-15}");
}

#[test]
fn a_listed_domain_is_reached_and_an_unlisted_one_is_not() {
    let script = r#"
        for address in 198.51.100.7 10.9.9.53; do ip address add $address/32 dev lo; done
        echo 'nameserver 10.9.9.53' > /etc/resolv.conf; echo served > page
        python3 -Sc '
import socket
server = socket.socket(type=socket.SOCK_DGRAM); server.bind(("10.9.9.53", 53)); open("/tmp/up", "w")
while True:
    query, client = server.recvfrom(512)
    question = query[12 : query.index(0, 12) + 5]
    answer = b"\xc0\x0c\0\1\0\1\0\0\0\x3c\0\4" + socket.inet_aton("198.51.100.7") if question[-3] == 1 else b""
    server.sendto(query[:2] + b"\x81\x80\0\1\0" + bytes([bool(answer), 0, 0, 0, 0]) + question + answer, client)' >/dev/null 2>&1 &
        python3 -m http.server -b 198.51.100.7 80 >/dev/null 2>&1 &
        await test -e /tmp/up; await curl -sf http://bad.test/page
        echo '{version: 1, name: one, extends: [parts/workspace, parts/scratch], defaults: {command: allow},
               network_rules: {domains: good.test, decision: allow}}' > /tmp/one.yml
        agentsh run --mode ptrace --policy /tmp/one.yml -- bash -c '
            curl -sS http://good.test/page; curl -s http://bad.test/page; echo $?; curl -s http://10.9.9.53:80/; echo $?'"#;
    let ran = in_gvisor(script);
    ran.ok().says("resolve bad.test (rule=default-deny-network)").says("10.9.9.53:80");
    assert_eq!(ran.stdout, "served\nserved\n6\n7\n", "{ran:#?}");
}

#[test]
fn git_pip_npm_and_gcc_work() {
    let script = r#"
        /opt/test/publish
        agentsh run --mode ptrace -- bash -ec '
            git clone -q /srv/www/repo.git; cd repo; echo mine > new; git add new; git commit -qm mine; git log --format=%s
            echo "int main(void) { return 5; }" > main.c; gcc main.c -o app; ./app || echo $?
            python3 -m venv --without-pip --system-site-packages venv
            venv/bin/python -m pip install -q --disable-pip-version-check --no-index --find-links http://127.0.0.1:8080 greet
            venv/bin/python -c "import greet; print(greet.hello())"
            echo {} > package.json; npm install --silent --no-audit --no-update-notifier http://127.0.0.1:8080/greet.tgz
            node -p "require(\"greet\")"'"#;
    let ran = in_gvisor(script);
    assert_eq!(ran.ok().stdout, "mine\ntwo\none\n5\nhello\nhello\n", "{ran:#?}");
    assert!(!ran.stderr.contains("denied"), "{ran:#?}");
}

#[test]
fn a_process_goes_on_when_continued_right_after_its_stop_and_not_before() {
    let script = r#"timeout 100 agentsh run -- sh -c '
        for round in $(seq 40); do sleep 0.1 & sleep 0.05; kill -STOP $!; kill -CONT $!; wait; done
        (sleep 1; echo second) & kill -CONT $!; kill -STOP $!; sleep 2; echo first; kill -CONT $!; wait'"#;
    in_gvisor(script).prints("first\nsecond");
}

#[test]
fn work_that_is_paused_for_its_cpu_limit_is_not_hung_up_on() {
    let script = r#"echo '{version: 1, name: slow, extends: agent-default, resource_limits: {cpu_quota_percent: 40}}' >/tmp/slow.yml
        for round in 1 2 3 4; do
            timeout 100 agentsh run --policy /tmp/slow.yml -- sh -c 'for job in 1 2 3 4; do seq 10 | xargs -n1 true & done; wait'
        done; echo done"#;
    in_gvisor(script).prints("done");
}

#[test]
fn every_command_with_too_many_processes_ends() {
    let script = r#"echo '{version: 1, name: few, extends: agent-default, resource_limits: {pids_max: 10}}' >/tmp/few.yml
        agentsh server --detach; session=$(agentsh session create --policy /tmp/few.yml | grep -om1 'session-[0-9a-f-]*')
        for round in $(seq 20); do
            timeout --foreground 30 agentsh exec $session -- sh -c 'for i in $(seq 30); do sleep 20 & done; wait' || echo $?
        done 2>&1 | sort -u"#;
    in_gvisor(script).prints("137\nagentsh: the session reached its limit pids_max: 10");
}
