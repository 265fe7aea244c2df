//! The fanotify back end, which judges the opens of a walk through a tree.

use crate::harness::{Entry, Host, Machine, Mode, Setup, User, Way, quote};

/// `peek FOLDER NAME` prints a file that it opens as `grep -r` would. FOLDER may be a descriptor's number.
const PEEK: &str = "#!/usr/bin/python3 -BS
import os, sys
folder = int(sys.argv[1]) if sys.argv[1].isdigit() else os.open(sys.argv[1], os.O_PATH)
try: os.write(1, os.read(os.open(sys.argv[2], os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), 99))
except OSError as error: sys.exit(error.strerror)";

pub const ENABLED: &str = "sandbox: {fanotify: {enabled: true}}";

const FILES: &str = "mkdir -p ~/.ssh sub; echo SECRET | tee .env sub/.env ~/.ssh/id >/dev/null
    echo fine | tee plain sub/plain sub/other >/dev/null";

fn has_fanotify(way: &Way) -> bool {
    let created = way.events("--type session_created --limit 1");
    created[0]["fields"]["layers"].as_array().unwrap().contains(&"fanotify".into())
}

fn prepared(setup: Setup<'_>, entry: Entry, user: User) -> Way {
    prepared_in(setup, entry, user, Mode::Landlock)
}

fn prepared_in(setup: Setup<'_>, entry: Entry, user: User, mode: Mode) -> Way {
    let way = Setup { files: FILES, config: ENABLED, ..setup }.way_in(entry, user, mode);
    way.machine.write("/opt/test/bin/peek", PEEK);
    way.machine.root("chmod +x /opt/test/bin/peek").ok();
    way.inside("peek . plain").prints("fine");
    assert!(has_fanotify(&way));
    way
}

/// As root with no daemon, and as another user of root's daemon.
fn both_ways(test: impl Fn(&Way)) {
    for (entry, user) in [(Entry::Run, User::Root), (Entry::Exec, User::Dev)] {
        println!("-- {entry:?} as {user:?}");
        test(&prepared(Setup::default(), entry, user));
    }
}

/// Runs `before` inside, then `between` outside as root, then `after` in the same command as `before`.
fn interleaved(way: &Way, before: &str, between: &str, after: &str) -> crate::harness::Ran {
    way.outside("rm -f /tmp/go /tmp/ready; mkfifo /tmp/go /tmp/ready").ok();
    way.machine.root(&format!("{{ read < /tmp/ready; {between}; echo > /tmp/go; }} >/dev/null 2>&1 &")).ok();
    way.inside(&format!("{before}; echo > /tmp/ready; read < /tmp/go; {after}"))
}

/// The kernel raises no fanotify event for a named pipe, which is why it is not the default.
#[test]
fn by_default_a_denied_named_pipe_cannot_be_read_however_it_is_opened() {
    Setup::files(FILES).every_way(|way| {
        way.machine.write("/opt/test/bin/peek", &PEEK.replace(" | os.O_NONBLOCK", ""));
        way.machine.root("chmod +x /opt/test/bin/peek").ok();
        way.inside("true").ok();
        let serve = |path: &str, text: &str| {
            way.outside(&format!(
                "mkdir -p $(dirname {path}); mkfifo {path}; {{ echo {text} > {path}; }} >/dev/null 2>&1 &"
            ))
            .ok();
        };
        serve("~/.ssh/pipe", "SECRET");
        way.refuses("peek ~/.ssh pipe", "deny-credentials");
        serve("sub/app/.env", "SECRET");
        way.refuses("peek sub/app .env", "deny-env-files");
        serve("sub/pipe", "fine");
        way.inside("peek sub pipe").prints("fine");
    });
}

#[test]
fn a_walk_reads_what_is_allowed_and_each_refusal_names_its_rule() {
    both_ways(|way| {
        let ran = way.inside("for _ in 1 2; do grep -r -e fine -e SECRET sub | sort; done; exit 1");
        ran.refused("deny-env-files").says("Operation not permitted");
        assert_eq!(ran.stdout, "sub/other:fine\nsub/plain:fine\n".repeat(2));
        way.refuses("peek sub .env", "deny-env-files");
        way.refuses("peek . ~/.ssh/id", "deny-credentials");
        way.refuses("ls ~/.ssh", "deny-credentials");
        way.refuses("peek /proc/self/cwd .env", "deny-env-files");
        way.refuses("exec 3< sub; peek 3 .env", "deny-env-files");
        // A folder's mark is not its files', even while something watches them.
        let watch =
            "import ctypes, os; c = ctypes.CDLL(None); c.inotify_add_watch(c.inotify_init(), b\"sub\", 0xfff)
os.listdir(\"sub\"); exit(os.system(\"peek sub .env\") > 0)";
        way.python(watch).refused("deny-env-files");
        // What the daemon opens for an event must not cost it its own locks on the log.
        let locks = "grep -c POSIX /proc/locks";
        let ran = way.inside(&format!(
            "{locks}; for name in events.db{{,-shm}}; do peek /var/lib/agentsh $name; done; {locks}"
        ));
        assert!(ran.stdout.lines().all(|count| count != "0") && !ran.stdout.contains("SQLite"), "{ran:#?}");
    });
}

#[test]
fn a_walk_is_not_trapped_and_its_marks_do_not_last() {
    let way = prepared(Setup::default(), Entry::Exec, User::Root);
    way.outside("mkdir many; cd many; seq 500 | split -l1").ok();
    let marks = "$(cat /proc/$(pgrep -ox agentsh)/fdinfo/* 2>/dev/null | grep -c 'fanotify ino')";
    let switches =
        "cat /proc/$(pgrep -ox agentsh)/task/*/status | awk '/^voluntary/ {sum += $2} END {print sum}'";
    let ran = way.outside(&format!(
        "before=$({switches}); via -c 'for _ in $(seq 10); do grep -r needle many; done'; echo $(($({switches}) - before))
        none() {{ test {marks} = 0; }}; await none"
    ));
    let switches: u32 = ran.ok().stdout.trim().parse().unwrap();
    assert!(switches < 2500, "the daemon was woken {switches} times for 5,000 opens");
}

#[test]
fn an_allow_does_not_follow_a_file_to_a_denied_name_or_new_content() {
    let policy = "extends: agent-default\nfile_rules: {name: shut, paths: '**/shut/**', operations: read, decision: deny}";
    let way = prepared(Setup::policy(policy), Entry::Exec, User::Dev);
    way.refuses("mkdir a; echo fine > a/x; grep -r needle a; mv a shut; peek shut x", "shut");
    way.refuses("mkdir -p c/{d,e,shut}; touch c/shut/x; find c", "shut");
    way.refuses("mkdir -p f/{g,h}; ls f f/g; mv f/h f/shut; ls f/shut", "shut");
    way.refuses("mkdir b; ls b; mv b sub/shut; ls sub/shut", "shut");
    interleaved(&way, "peek . plain", "mv plain .env.local; echo SECRET > .env.local", "peek . .env.local")
        .refused("deny-env-files");
    way.outside("echo SECRET > later; via -c 'peek . later' >/dev/null; mv later .env.later; via -c 'peek . .env.later'")
        .refused("deny-env-files");
    interleaved(&way, "grep -rq needle sub 2>/dev/null", "echo SECRET > sub/.env.new", "peek sub .env.new")
        .refused("deny-env-files");
}

#[test]
fn an_allow_for_one_program_is_not_kept_for_the_next() {
    let policy = "extends: agent-default
file_rules: {paths: /workspace/sub/.env, programs: /usr/bin/grep, operations: read, decision: allow}";
    let way = prepared(Setup::policy(policy), Entry::Run, User::Root);
    way.inside("grep -rl SECRET sub").prints("sub/.env");
    way.refuses("grep -rq SECRET sub; peek sub .env", "deny-env-files");
}

#[test]
fn no_descriptor_leads_to_an_unmarked_mount() {
    both_ways(|way| {
        way.outside("via -c 'peek 3 plain' 3< sub").prints("fine");
        way.outside("via -c 'peek 3 .env' 3< sub").refused("deny-env-files");
        way.outside("via -c 'peek 3 ../../$HOME/.ssh/id' 3< sub").refused("deny-credentials");
        way.outside("mkdir gone; exec 3< gone; rmdir gone; via -c 'peek 3 ../.env'")
            .says("cannot find the folder");
        let outsider =
            way.outside("sleep 30 & via -c \"peek /proc/$!/cwd .env\"; status=$?; kill $!; exit $status");
        assert_eq!(outsider.exits(1).stdout, "");
        way.refuses("kill -9 $(pgrep -n fanotify-holder)", "self-protection");
        // The broker has opened this one by the daemon's mounts.
        way.inside("exec 3< plain; peek /proc/self/fd 3").exits(1).says("Too many levels of symbolic links");
    });
}

#[test]
fn processes_and_devices_are_left_to_the_broker() {
    both_ways(|way| {
        way.machine.root("for at in /dev /dev/shm /workspace; do mknod -m 666 $at/endless c 1 5; done").ok();
        for place in ["/proc/$! environ", "/proc/$! mem", "/dev endless", "/dev/shm endless", ". endless"] {
            let ran = way.inside(&format!("sleep 9 & peek {place}; status=$?; kill $!; exit $status"));
            assert_eq!(ran.exits(1).says("Permission denied").stdout, "");
        }
        way.inside("echo fine > /dev/shm/x; peek /dev/shm x; peek /proc/sys/kernel ostype; head -c4 /proc/self/status; head -c1 /dev/endless | wc -c")
            .prints("fine\nLinux\nName1");
        way.inside("find /proc/self/ -maxdepth 1 -name status; cat /proc/$$/comm; :")
            .prints("/proc/self/status\nbash");
    });
}

#[test]
fn mounts_and_folders_that_appear_later_are_there_and_under_the_rules() {
    let way = prepared(Setup::default(), Entry::Exec, User::Dev);
    let fill = |at: &str| format!("echo SECRET > {at}/.env; echo fine > {at}/plain; cp /bin/echo {at}");
    way.inside("sleep 60 >/dev/null 2>&1 &").ok();
    way.machine
        .root(&format!("mount -t tmpfs late /mnt; mkdir /late; {}; {}", fill("/mnt"), fill("/late")))
        .ok();
    for at in ["/mnt", "/late"] {
        way.inside(&format!("peek {at} plain; {at}/echo ran; pgrep -c sleep")).prints("fine\nran\n1");
        way.refuses(&format!("peek {at} .env"), "deny-env-files");
    }
    way.machine.root("umount /mnt").ok();
    way.inside("ls /mnt | grep -c plain; :").prints("0");

    let mount = format!("mount --make-rshared /; mount -t tmpfs late sub; {}; touch sub/new", fill("sub"));
    interleaved(
        &way,
        ":",
        &mount,
        "until test -e sub/new; do sleep 0.01; done; peek sub plain; peek sub .env",
    )
    .refused("deny-env-files")
    .shows("fine");
}

#[test]
fn a_mount_that_was_hidden_at_the_start_is_not_uncovered_unmarked() {
    let way = prepared(Setup::default(), Entry::Run, User::Root);
    way.outside(
        "mount -t tmpfs low sub; echo SECRET > sub/.env; echo fine > sub/low; mount -t tmpfs high sub",
    )
    .ok();
    interleaved(
        &way,
        ":",
        "umount sub",
        "until test -e sub/low; do sleep 0.01; done; peek sub low; peek sub .env",
    )
    .refused("deny-env-files")
    .shows("fine");
}

#[test]
fn the_death_of_the_daemon_or_the_warden_opens_nothing() {
    let spy = "import os
folder, out = os.open('.', os.O_PATH), os.open('/tmp/loot', os.O_WRONLY | os.O_CREAT)
while True:
    try: os.write(out, os.read(os.open('.env', os.O_NOFOLLOW, dir_fd=folder), 9))
    except OSError: pass # spy";
    let (daemon, warden) = ("$(pgrep -ox agentsh)", "$(pgrep agentsh-warden)");
    // The last is what `pkill -9 -f agentsh` would find on this machine.
    let by_name = "$(pgrep -f 'agent[s]h (server|__session|exec)')";
    for victims in [daemon, warden, "$(pgrep fanotify-holder)", &format!("{daemon} {warden}"), by_name] {
        let way = prepared(Setup::default(), Entry::Exec, User::Root);
        way.machine.write("/tmp/spy.py", spy);
        way.outside(&format!(
            "via -c 'python3 /tmp/spy.py' >/dev/null 2>&1 & await test -e /tmp/loot
            victims=\"{victims}\"; kill -STOP $victims; kill -9 $victims
            gone() {{ ! pgrep -f 'python3 /tmp/sp[y].py$' >/dev/null && ! pgrep -r RSD fanotify-holder >/dev/null; }}
            await gone && wc -c < /tmp/loot"
        ))
        .prints("0");
    }
}

#[test]
fn a_name_swapped_during_a_walk_reads_no_denied_file() {
    let way = prepared(Setup::default(), Entry::Run, User::Root);
    let race = "import os, threading
folder, seen = os.open('.', os.O_PATH), set()
os.mkdir('own'); open('own/key', 'w').write('fine'); os.symlink('own', 'way')
def swap():
    for turn in range(300): os.symlink((os.path.expanduser('~/.ssh'), 'own')[turn % 2], 'next'); os.rename('next', 'way')
thread = threading.Thread(target=swap); thread.start()
while thread.is_alive() or not seen:
    try: file = os.open('way/key', os.O_NOFOLLOW, dir_fd=folder); seen.add(os.read(file, 9)); os.close(file)
    except OSError: pass
print(seen)";
    way.outside("echo SECRET > ~/.ssh/key").ok();
    assert_eq!(way.python(race).says("(rule=deny-credentials)").stdout, "{b'fine'}\n");
}

#[test]
fn a_session_that_fanotify_could_not_hold_keeps_the_broker() {
    let way = prepared(Setup::default(), Entry::Run, User::Root);
    let gets = |before: &str, options: &str| {
        way.outside(&format!("{before}\nagentsh run {options} -- peek sub .env")).refused("deny-env-files");
        has_fanotify(&way)
    };
    let under = |rule: &str| {
        let policy = format!("{{version: 1, name: p, extends: agent-default, file_rules: [{rule}]}}");
        gets(&format!("echo {} > /tmp/p.yml", quote(&policy)), "--policy /tmp/p.yml")
    };
    assert!(under("{paths: '**/secrets/**', decision: deny}"));
    for rule in [
        "{paths: /srv/**, decision: approve}",
        "{paths: /srv/**, decision: audit}",
        "{paths: /proc/*/fd, decision: deny}",
        "{paths: /absent/**, decision: allow}",
    ] {
        assert!(!under(rule), "{rule}");
    }
    assert!(!gets("mkfifo .env.piped", ""));
    assert!(!gets("mkdir sub/web; mv .env.piped sub/web", ""));
    assert!(!gets("rm sub/web/.env.piped; mount -t proc proc /mnt", ""));
    assert!(gets("umount /mnt", ""));

    for host in [Host("fanotify"), Host("fanotify-effect"), Host("mount"), Host::NO_LANDLOCK] {
        let machine = Machine::on(host);
        machine.write("/etc/agentsh/config.yml", ENABLED);
        machine.root("echo SECRET > .env; agentsh run -- grep -r SECRET .").refused("deny-env-files");
        assert!(
            !machine.root("agentsh events query --type session_created").ok().stdout.contains("\"fanotify\"")
        );
    }
}

#[test]
fn the_workspace_is_at_both_paths_with_no_overlay() {
    for config in ["", ENABLED] {
        let way = Setup { config, ..Setup::default() }.way_in(Entry::Exec, User::Dev, Mode::Landlock);
        way.outside("mkdir -p /tmp/above/project; cd /tmp/above/project; echo SECRET > .env; echo fine | tee plain > gone; agentsh session create").ok();
        let inside = |script: &str| way.outside(&format!("agentsh exec -- bash -c {}", quote(script)));
        inside("cat /workspace/plain; cd /workspace; echo new > made; rm gone; cat /tmp/above/project/made")
            .prints("fine\nnew");
        inside("cd /workspace; python3 -c 'import socket; socket.socket(1).bind(\"/workspace/s\")'; rm s")
            .prints("");
        inside("cat /workspace/.env").refused("deny-env-files");
        inside("grep -r SECRET /workspace").refused("deny-env-files");
        inside("cd /workspace; echo x > CLAUDE.md").refused("deny-agent-config");
        way.outside("rm /tmp/above/project/.env").ok();
        inside("mv /tmp/above /tmp/moved").exits(1).says("busy");
        way.outside("ls /workspace; agentsh trash list").shows("/tmp/above/project/gone");
    }
}

#[test]
fn with_the_overlay_a_walk_is_judged_once_and_nothing_uncovers_the_workspace() {
    let way = prepared_in(Setup::default(), Entry::Exec, User::Dev, Mode::Full);
    way.refuses("peek sub .env", "deny-env-files");
    way.refuses("peek . ~/.ssh/id", "deny-credentials");
    way.outside("via -c 'peek 3 plain' 3< sub").prints("fine");
    way.outside("via -c 'peek 3 .env' 3< sub").refused("deny-env-files");
    way.machine.root("mount -t tmpfs late /mnt; echo fine > /mnt/plain").ok();
    way.inside("peek /mnt plain; cp /bin/echo .; ./echo ran; stat -fc %t .").prints("fine\nran\n65735546");
    way.refuses("peek sub .env", "deny-env-files");
}

#[test]
fn parallel_callers_are_served_on_several_threads() {
    let way = Setup::files(FILES).way_in(Entry::Exec, User::Root, Mode::Landlock);
    let jobs = "for job in {1..8}; do for _ in {1..500}; do read -r line < plain; echo $line; done & done";
    way.inside(&format!("{{ {jobs}; wait; }} | uniq -c")).prints("   4000 fine");
    let brokers = way.outside("cat /proc/$(pgrep -ox agentsh)/task/*/comm | grep -cx broker; nproc");
    let [brokers, cpus] =
        [0, 1].map(|line| brokers.stdout.lines().nth(line).unwrap().parse::<u32>().unwrap());
    assert!(brokers >= cpus.min(2), "{brokers}");
}
