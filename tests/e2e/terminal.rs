//! A person at a terminal.

use crate::harness::{Setup, quote};

fn at_a_terminal(keys: &str) {
    let program = format!("from terminal import *\nt = outer_shell()\n{keys}\nprint('done')");
    Setup::files("echo SECRET > .env").every_way(|way| {
        way.outside(&format!("python3 -Bc {}", quote(&program))).prints("done");
    });
}

#[test]
fn ctrl_c_ends_the_job_and_leaves_the_terminal_as_it_was() {
    at_a_terminal(
        r#"
t.type("stty -g; echo mark$?\n"); before = t.expect("mark0").split()[-1]
t.type("via -c 'sh -c \"echo re$?dy; exec sleep 100\"; echo on'\n"); t.expect("re0dy")
t.type("\x03"); t.expect("outer> ")
t.type("echo status $?; stty -g; echo mark$?\n"); t.expect("status 130")
assert t.expect("mark0").strip() == before"#,
    );
}

#[test]
fn ctrl_z_stops_the_job_and_fg_resumes_it() {
    at_a_terminal(
        r#"
t.type("via -c 'echo re$?dy; read line; echo got-$line'\n"); t.expect("re0dy")
t.type("\x1a"); t.expect("Stopped"); t.expect("outer> ")
t.type("fg\n"); t.expect("got-$line'")
t.type("word\r"); t.expect("got-word"); t.expect("outer> ")"#,
    );
}

#[test]
fn a_resize_reaches_the_command() {
    at_a_terminal(
        r#"
t.resize(30, 100)
t.type("via -c 'trap \"stty size; exit\" WINCH; stty size; while :; do sleep 0.05; done'\n"); t.expect("30 100")
t.resize(40, 120); t.expect("40 120")"#,
    );
}

#[test]
fn vim_edits_a_file() {
    at_a_terminal(
        r#"
t.type("via -c 'vim -u NONE -i NONE note'\n"); t.expect("[New")
t.type("ihello\x1b"); t.expect("hello"); t.type(":wq\r"); t.expect("outer> ")
assert open("note").read() == "hello\n""#,
    );
}

#[test]
fn an_interactive_shell_has_job_control_and_hears_of_refusals_at_once() {
    at_a_terminal(
        r#"
t.type("via --norc\n"); t.expect("bash-")
t.type("sh -c 'echo re$?dy; exec sleep 100'\r"); t.expect("re0dy"); t.type("\x1a"); t.expect("Stopped")
t.type("cat .env\r"); t.expect("rule=deny-env-files")
t.type("echo t$?y > /dev/tty; echo o$?t > /dev/stdout; echo n$?me > $(tty)\r"); t.expect("t1y"); t.expect("o0t"); t.expect("n0me")
t.type("fg\r"); t.expect("sleep 100'"); time.sleep(0.3); t.type("\x03"); t.expect("bash-")
t.type("exit 7\r"); t.expect("outer> "); t.type("echo status $?\n"); t.expect("status 7")"#,
    );
}

#[test]
fn in_a_pipeline_the_keyboard_is_taken_only_when_needed() {
    at_a_terminal(
        r#"
t.type("via -c 'echo re$?dy; sleep 2' | { read -r first; echo $first; read -r key </dev/tty; echo other-$key; }\n")
t.expect("re0dy"); t.type("mine\n"); t.expect("other-mine"); t.expect("outer> ")
t.type("echo piped | via -c 'echo re$?dy >&2; read -r key </dev/tty; echo $(cat)-$key' | cat\n")
t.expect("re0dy\r\n"); t.type("typed\n"); t.expect("piped-typed")"#,
    );
}
