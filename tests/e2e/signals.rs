//! Signal rules.

use crate::harness::{Entry, Mode, Setup, User, quote};

#[test]
fn signals_stay_within_the_session() {
    Setup::default().every_way(|way| {
        way.inside("sleep 100 & kill $!; wait $!; echo $?; timeout 0.1 sleep 100; echo $?")
            .prints("143\n124");
        let outsider = way.outside("sleep 100 >/dev/null 2>&1 & echo $!").stdout;
        way.refuses(&format!("kill {outsider}"), "default-deny-signals");
        way.refuses(&format!("prlimit --cpu=0 --pid {outsider}"), "self-protection");
        way.outside(&format!("kill {outsider}")).ok();
    });
}

#[test]
fn commands_of_one_session_run_together_and_signal_each_other() {
    Setup::default().with_daemon(|way| {
        way.outside("via -c 'trap \"echo got; exit\" USR1; echo $$ > pid; while :; do sleep 0.02; done' & await test -s pid; via -c 'kill -USR1 $(cat pid)'; wait")
            .prints("got");
    });
}

#[test]
fn a_signal_to_the_caller_reaches_the_command() {
    Setup::default().same_as_native(
        |_| (),
        "via -c 'trap \"echo usr1\" USR1; trap \"echo term; exit 5\" TERM; touch up; while :; do sleep 0.02; done' >/tmp/out &
        await test -e up; kill -USR1 $!; await grep -q usr1 /tmp/out; kill $!; wait $!; echo $?; cat /tmp/out",
    );
}

#[test]
fn rules_refuse_absorb_redirect_and_let_out() {
    let policy = "
extends: agent-default
signal_rules:
  - {name: no-quit, signals: QUIT, target: {type: children}, decision: deny}
  - {name: swallow, signals: '@reload', decision: absorb}
  - {name: soften, signals: SIGKILL, decision: redirect, redirect_to: SIGTERM}
  - {name: outside, signals: TERM, target: {type: external}, decision: allow}
";
    Setup::policy(policy).every_way(|way| {
        way.refuses("sleep 100 & kill -QUIT $!; status=$?; kill $!; exit $status", "no-quit");
        way.inside("sleep 100 & kill -HUP $! && kill -KILL $!; wait $!; echo $?").prints("143");
        assert_eq!(way.events("--type signal_absorbed,signal_redirected").len(), 2);
        way.outside("sleep 100 & via -c \"kill $!\"; wait $!; echo $?").prints("143");
        way.refuses("kill $(pgrep -x agentsh)", "self-protection");
    });
}

#[test]
fn a_process_stops_while_one_of_its_threads_waits_in_a_broker() {
    let program = "import os, signal, threading, time
os.mkfifo('pipe')
if (child := os.fork()) == 0:
    reader = threading.Thread(target=lambda: print(open('pipe').read(), flush=True)); reader.start(); reader.join(); os._exit(0)
states = lambda: [open(f'/proc/{child}/task/{it}/stat').read().split()[2] for it in os.listdir(f'/proc/{child}/task')]
while len(states()) < 2 or 'R' in states(): time.sleep(0.01)
os.kill(child, signal.SIGSTOP); print(os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1]), flush=True)
os.kill(child, signal.SIGCONT); open('pipe', 'w').write('through'); os.wait()";
    for mode in [Mode::Landlock, Mode::Ptrace] {
        Setup::default().way_in(Entry::Run, User::Dev, mode).python(program).prints("True\nthrough");
    }
}

#[test]
fn a_folder_in_proc_serves_as_a_handle_under_the_same_rules() {
    let way = Setup::default().way(Entry::Exec, User::Root);
    let send = |pid: &str| {
        let program =
            "import os, signal, sys; signal.pidfd_send_signal(os.open(sys.argv[1], os.O_RDONLY), 15)";
        format!("python3 -c {} /proc/{pid}", quote(program))
    };
    way.inside(&format!("sleep 100 & {}; wait $!; echo $?", send("$!"))).prints("143");
    way.inside(&send("uptime")).exits(1).says("Bad file descriptor");
    let outsider = way.outside("sleep 100 >/dev/null 2>&1 & echo $!").stdout;
    way.inside(&send(outsider.trim())).exits(1).says("denied signal");
}
