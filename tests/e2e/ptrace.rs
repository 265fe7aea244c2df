//! The ptrace backend, alone and beside the listener.

use crate::harness::{Entry, Host, Mode, Setup, User, Way, quote};

const FILES: &str = "echo SECRET > .env; echo fine > fine";

/// With the kernel's filter and no root; with a stop at every call and no Landlock; and for sockets only.
const WAYS: [(Host, Entry, User, Mode); 3] = [
    (Host::PLAIN, Entry::Run, User::Dev, Mode::Ptrace),
    (Host("seccomp,landlock,process-vm,openat2"), Entry::Exec, User::Root, Mode::Ptrace),
    (Host::DOCKER, Entry::Exec, User::Dev, Mode::Landlock),
];

fn traced(setup: Setup<'_>, test: impl Fn(&Way)) {
    for (host, entry, user, mode) in WAYS {
        println!("-- {mode:?} on {host:?}");
        let way = setup.way_on(host, entry, user, mode);
        way.machine.build_probe();
        test(&way);
    }
}

#[track_caller]
fn same_as_outside(way: &Way, script: &str) {
    let expected = way.outside(script).ok().stdout.clone();
    assert!(expected.len() > 1, "nothing to compare");
    way.inside(script).prints(expected.trim_end());
}

#[test]
fn threads_and_vforked_children_are_under_the_rules() {
    traced(Setup::files(FILES), |way| {
        way.inside("grep -c 'TracerPid:.[1-9]' /proc/self/status; probe vfork fine").prints("1\nfine\nok");
        way.inside("probe vfork .env").says("(rule=deny-env-files)");
        let on_thread = |work: &str| {
            let count = if work.contains("exec") { 1 } else { 200 };
            way.python(&format!(
                "import os, concurrent.futures as f\nprint(set(f.ThreadPoolExecutor(8).map(lambda _: {work}, range({count}))))"
            ))
        };
        on_thread("open('fine').read()").prints("{'fine\\n'}");
        on_thread("open('.env').read()").refused("deny-env-files");
        on_thread("os.execv('/bin/cat', ['cat', 'fine'])").prints("fine");
        on_thread("os.execv('/usr/bin/sudo', ['sudo', 'true'])").refused("deny-privilege-tools");
        // With so little room, the exec fails when the old program is already gone.
        let doomed = "import os, resource, threading, time
def start(): resource.setrlimit(resource.RLIMIT_AS, (1 << 20, 1 << 20)); os.execv('/usr/bin/python3', ['python3'])
threading.Thread(target=start).start(); time.sleep(60)";
        same_as_outside(way, &format!("python3 -c {} 2>/dev/null; echo $?", quote(doomed)));
        way.outside("probe untraced").prints("ok");
        way.inside("probe untraced").prints("EPERM");
        way.inside("probe i386").exits(137).says("(rule=foreign-abi)");
    });
}

#[test]
fn signals_and_interrupted_calls_are_as_without_a_tracer() {
    traced(Setup::default(), |way| {
        same_as_outside(
            way,
            "probe siginfo; probe epoll; probe signal-storm; mkfifo pipe; probe interrupted-open pipe 0
            (sleep 0.3; : > pipe) & probe interrupted-open pipe 1; timeout 0.1 cat pipe; echo $?; rm pipe
            set -m; sleep 100 & kill -STOP $!; wait $!; echo $?; kill $!; kill -CONT $!
            while test -e /proc/$!; do sleep 0.01; done; wait $!; echo $?",
        );
    });
}

#[test]
fn ctrl_z_and_ctrl_c_reach_a_job_even_while_a_broker_waits_for_it() {
    let keys = r#"
from terminal import *
t = outer_shell()
t.type("via --norc\n"); t.expect("bash-")
t.type("sh -c 'echo re$?dy; read line < pipe; echo got-$line; read line < idle'\r"); t.expect("re0dy")
until_blocked("re$?dy"); t.type("\x1a"); t.expect("Stopped"); t.expect("bash-")
t.type("echo word > pipe &\r"); t.expect("bash-"); t.type("fg %1\r"); t.expect("got-word")
until_blocked("re$?dy"); t.type("\x03"); t.expect("bash-"); t.type("echo status $?\r"); t.expect("status 130")
t.type("exit 7\r"); t.expect("outer> "); t.type("echo status $?\n"); t.expect("status 7")
print('done')"#;
    traced(Setup::files("mkfifo pipe idle"), |way| {
        way.outside(&format!("python3 -Bc {}", quote(keys))).prints("done");
    });
}

#[test]
fn a_blocked_call_holds_up_no_other_and_sockets_are_judged() {
    let program = "
import array, os, socket, sys, threading
os.mkfifo('pipe')
for _ in range(20): threading.Thread(target=lambda: open('pipe'), daemon=True).start()
full, unread = socket.socketpair()
threading.Thread(target=lambda: full.sendmsg([bytes(8 << 20)]), daemon=True).start()
server = socket.create_server(('127.0.0.1', 0))
socket.create_connection(server.getsockname()).sendmsg([b'tcp'])
print(server.accept()[0].recv(9))
os.closerange(20, 100)
one, other = socket.socketpair()
socket.send_fds(one, [b'x'], [os.open('fine', os.O_RDONLY)])
print(os.read(socket.recv_fds(other, 1, 1)[1][0], 9), flush=True)
os._exit(0)";
    traced(Setup::files(FILES), |way| {
        way.python(program).prints("b'tcp'\nb'fine\\n'");
        way.inside(": <>/dev/udp/127.0.0.1/9").prints("");
        way.refuses(": <>/dev/udp/198.51.100.7/9", "default-deny-network");
        way.inside("agentsh exec -- cat fine").prints("fine");
    });
}

#[test]
fn a_path_that_changes_under_a_call_reaches_nothing_denied() {
    let setup = Setup {
        policy: "extends: agent-default\ncommand_rules: [{name: no-id, commands: id, decision: deny}]",
        files: &format!("{FILES}; ln -s /bin/pwd pwd; ln -s /usr/bin/id bad"),
        ..Setup::default()
    };
    let way = setup.way_in(Entry::Run, User::Dev, Mode::Ptrace);
    way.machine.build_probe();
    for race in ["open-race", "shared-open-race"] {
        let script = format!("probe {race} fine .env | sort -u");
        way.outside(&format!("won() {{ {script} | grep -q SECRET; }}; await won")).ok();
        assert_eq!(way.inside(&script).says("(rule=deny-env-files)").stdout, "fine\n");
    }
    let ran = way.inside("probe exec-race ./pwd ./bad");
    assert!(!ran.shows("/workspace").says("(rule=no-id)").stdout.contains("uid="), "{ran:#?}");
}

#[test]
fn a_tracee_can_change_neither_the_tracers_page_nor_our_processes() {
    let policy = "defaults: {file: allow, command: allow}";
    let config = "sandbox: {seccomp: {syscalls: {allow: [ptrace, process_vm_readv]}}}";
    let way = Setup { config, policy, ..Setup::default() }.way_on(
        Host::NO_LANDLOCK,
        Entry::Exec,
        User::Root,
        Mode::Ptrace,
    );
    way.machine.build_probe();
    way.inside("probe remap 0x30000").prints("ok\nok\nok\nok");
    way.inside("probe remap 0x10000").prints("EPERM\nEPERM\nEPERM\nEPERM");
    way.refuses(": > /proc/self/mem", "self-protection");
    let read = |pid: &str| {
        let program = "import ctypes, sys; sys.exit(ctypes.CDLL(None).process_vm_readv(int(sys.argv[1]), 0, 0, 0, 0, 0))";
        format!("python3 -c {} {pid}", quote(program))
    };
    way.inside(&format!("sleep 60 & {}; echo $?; kill $!", read("$!"))).prints("0");
    for name in ["agentsh", "agentsh-warden", "agentsh-launch", "agentsh-keeper"] {
        let pid = format!("$(pgrep -ox {name})");
        way.refuses(&read(&pid), "self-protection");
        way.inside(&format!("cat /proc/{pid}/mem")).exits(1).says("(rule=");
    }
    way.refuses(
        "python3 -c \"import ctypes; exit(ctypes.CDLL(None).ptrace(16, $(pgrep -ox agentsh), 0, 0))\"",
        "cannot-inspect",
    );
}

#[test]
fn tracees_die_with_their_tracer_even_when_the_warden_is_gone() {
    for (host, _, user, mode) in WAYS {
        let way = Setup::default().way_on(host, Entry::Exec, user, mode);
        way.inside("sleep 1234 >/dev/null 2>&1 &").ok();
        way.machine
            .root("await pgrep -fx 'sleep 1234' && kill -STOP $(pgrep -x agentsh-warden) && kill -KILL $(pgrep -x agentsh)")
            .ok();
        way.machine.root("gone() { ! pgrep -fx 'sleep 1234'; }; await gone").ok();
    }
}

#[test]
fn redirects_and_undo_work_through_the_tracer() {
    let policy = "extends: agent-default
command_rules: [{name: quiet, commands: id, decision: redirect, redirect_to: {command: echo, args: [instead]}}]";
    traced(Setup { policy, files: FILES, ..Setup::default() }, |way| {
        way.inside("id; python3 -c 'import os, threading; threading.Thread(target=os.execv, args=(\"/usr/bin/id\", [\"id\"])).start()'")
            .ok()
            .shows("instead\ninstead");
        way.inside("rm fine; ls").prints("");
        way.outside("agentsh undo >/dev/null; cat fine").prints("fine");
    });
}

#[test]
fn before_linux_5_19_a_signal_makes_no_call_happen_twice() {
    let way = Setup::default().way_on(Host::LINUX_5_10, Entry::Exec, User::Dev, Mode::Landlock);
    way.machine.build_probe();
    way.inside("probe signal-storm").prints("ok");
}
