//! The FUSE workspace, and the file broker beside it.

use crate::harness::{Entry, Mode, Setup, User, Way, is_thorough, quote};

const FILE_SYSTEM: &str = "grep ' /workspace ' /proc/self/mounts | tail -1 | grep -c fuse.agentsh || true";
const TREE: &str = "find . -mindepth 1 -name '.agentsh_trash*' -prune -o -printf '%p %y %m %l\\n' -type f -exec md5sum {} + | sort";

#[test]
fn a_session_has_the_mode_that_it_reports_and_the_mount_is_its_alone() {
    Setup::default().every_way(|way| {
        way.inside(FILE_SYSTEM).prints(if way.mode == Mode::Full { "1" } else { "0" });
        let mode = format!("{:?}", way.mode).to_lowercase();
        assert_eq!(way.events("--type session_created")[0]["fields"]["mode"], mode.as_str());
        way.outside(&format!("via -c 'touch up; sleep 9' & await test -e up; {FILE_SYSTEM}; kill $!"))
            .shows("0");
    });
}

#[test]
fn the_config_and_the_host_choose_the_mode() {
    let way = Setup::default().way(Entry::Native, User::Root);
    let mounts = |user, options: &str, config: &str| {
        way.machine.write("/tmp/config.yml", config);
        way.machine.sh(
            user,
            &format!("agentsh run --config /tmp/config.yml {options} -- sh -c {}", quote(FILE_SYSTEM)),
        )
    };
    mounts(User::Root, "", "").prints("0");
    mounts(User::Root, "--mode full", "").prints("1");
    mounts(User::Root, "", "sandbox: {fuse: {enabled: true}}").prints("1");
    mounts(User::Root, "", "minimum_security_mode: ptrace").prints("1");
    mounts(User::Root, "", "minimum_security_mode: full").prints("1");
    mounts(User::Dev, "", "").prints("0");
    mounts(User::Dev, "", "sandbox: {fuse: {enabled: true}}").prints("1");
    let detect = |user| way.machine.sh(user, "agentsh detect --output json").json();
    let (proved, likely) = (detect(User::Root), detect(User::Dev));
    assert!(proved["security_mode"] == "full" && proved["capabilities"]["fuse"] == true, "{proved:#}");
    assert!(likely["security_mode"] == "full" && likely["unproved"][0] == "fuse", "{likely:#}");

    way.machine.root("rm /dev/fuse").ok();
    assert_eq!(detect(User::Root)["security_mode"], "landlock");
    mounts(User::Root, "", "").prints("0");
    mounts(User::Root, "", "sandbox: {fuse: {enabled: true}}").ok().shows("0").says("cannot open /dev/fuse");
    for (options, config) in [
        ("--mode full", ""),
        ("--review", ""),
        ("", "minimum_security_mode: full"),
        ("", "sandbox: {fuse: {enabled: true}, allow_degraded: false}"),
    ] {
        mounts(User::Root, options, config)
            .exits(1)
            .says("needs the FUSE overlay, and cannot open /dev/fuse");
    }
}

#[test]
fn the_workspace_is_at_both_paths_under_the_same_rules() {
    let way = Setup::default().way_in(Entry::Exec, User::Dev, Mode::Full);
    way.outside("mkdir -p /tmp/above/project; cd /tmp/above/project; echo SECRET > .env; echo fine | tee plain > gone; agentsh session create").ok();
    let inside = |script: &str| way.outside(&format!("agentsh exec -- bash -c {}", quote(script)));
    inside("cat /workspace/plain; cd /workspace; echo new > made; rm gone; cat /tmp/above/project/made")
        .prints("fine\nnew");
    inside("cat /workspace/.env").refused("deny-env-files");
    inside("cd /workspace; echo x > CLAUDE.md").refused("deny-agent-config");
    way.outside("rm /tmp/above/project/.env").ok();
    inside("mv /tmp/above /tmp/moved").exits(1).says("busy");
    way.outside("ls /workspace; cd /tmp/above/project; agentsh undo >/dev/null; ls")
        .prints("gone\nmade\nplain");
    way.outside("agentsh session create --workspace /tmp/above/project --real-paths >/dev/null; agentsh exec -- ls /workspace").prints("");
}

#[test]
fn the_overlay_itself_refuses_what_no_broker_has_seen() {
    let way = Setup::files(
        "echo SECRET > .env; echo fine | tee plain gone > CLAUDE.md; mkdir -p g/hooks sub; touch g/hooks/x",
    )
    .way_in(Entry::Run, User::Root, Mode::Full);
    // Root, outside, reaches the mount through a process that is inside.
    let through = |script: &str| {
        way.outside(&format!("via -c 'echo $$ > /tmp/pid; exec sleep 30' & await test -s /tmp/pid
            (cd /proc/$(cat /tmp/pid)/root/workspace; {script}); status=$?; rm /tmp/pid; kill $!; wait; exit $status"))
    };
    through("cat plain; echo more >> plain; mv plain moved; rm gone").ok().shows("fine");
    way.outside("agentsh trash list").shows("/workspace/gone");
    for (script, rule) in [
        ("cat .env", "deny-env-files"),
        ("ln .env other", "deny-env-files"),
        ("mv .env other", "deny-env-files"),
        ("chmod 600 CLAUDE.md", "deny-agent-config"),
        ("rm CLAUDE.md", "deny-agent-config-removal"),
        ("echo x > .npmrc", "deny-client-settings"),
        ("mv g sub/.git", "deny-git-links"),
    ] {
        through(script).refused(rule);
    }
}

#[test]
fn edits_from_outside_show_at_once_and_wake_a_watcher() {
    let watcher = "import ctypes, os; libc = ctypes.CDLL(None); watch = libc.inotify_init()
libc.inotify_add_watch(watch, b'.', 8 | 128); open('/tmp/watching', 'w')
for _ in range(3): os.read(watch, 999); print(os.stat('file').st_size, open('file').read().strip(), flush=True)";
    Setup::files("echo a > file; mkdir folder").both_modes(Entry::Exec, User::Dev, |way| {
        way.outside("for n in 1 22 333; do via -c 'cat new folder/* 2>&1; stat file' >/dev/null; echo $n > new; echo $n > t; mv t file
            rm -r folder; mkdir folder; touch folder/$n; via -c 'echo $(cat new file; stat -c %s file; ls folder)'; rm new; done")
            .prints("1 1 2 1\n22 22 3 22\n333 333 4 333");
        way.inside("(cd folder; until test -e /tmp/go; do sleep 0.02; done; /bin/pwd; readlink /proc/self/fd/3) 3<file >/tmp/late &").ok();
        way.outside("via -c true; touch /tmp/go; await grep -q file /tmp/late; cat /tmp/late").prints("/workspace/folder\n/workspace/file");
        way.outside(&format!("via -c {} > /tmp/seen & await test -e /tmp/watching
            echo outside >> file; await grep -q outside /tmp/seen
            echo replaced > /workspace/folder/t; mv folder/t file; await grep -q replaced /tmp/seen
            via -c 'echo inside >> file'; wait $!; cat /tmp/seen", quote(&format!("python3 -c {}", quote(watcher)))))
            .prints("12 333\noutside\n9 replaced\n16 replaced\ninside");
    });
}

#[test]
fn databases_locks_sockets_and_fifos_are_shared_with_the_outside() {
    let writer = "import sqlite3; db = sqlite3.connect('db', timeout=60, isolation_level=None)
for _ in range(150): db.execute('begin immediate'); db.execute('update t set n = ?', (db.execute('select n from t').fetchone()[0] + 1,)); db.execute('commit')";
    let files = "python3 -c \"import sqlite3; sqlite3.connect('db').executescript('pragma journal_mode = wal; create table t (n); insert into t values (0)')\"; mkfifo fifo";
    Setup::files(files).both_modes(Entry::Exec, User::Dev, |way| {
        way.machine.write("/tmp/writer.py", writer);
        way.outside("via -c 'python3 /tmp/writer.py & python3 /tmp/writer.py; wait' & python3 /tmp/writer.py; wait").prints("");
        way.python("import sqlite3; print(*sqlite3.connect('db').execute('select n, (select * from pragma_integrity_check) from t').fetchone())").prints("450 ok");
        way.outside("exec 9> lock; flock 9; via -c 'flock -n lock true; echo $?; flock -w 0.1 lock true; echo $?' 9>&-
            via -c 'touch waiting; flock lock echo got' 9>&- & await test -e waiting; flock -u 9; wait").prints("1\n1\ngot");
        way.python("import fcntl, os, subprocess
f = open('lock', 'w'); fcntl.lockf(f, fcntl.LOCK_EX); other = ['python3', '-c', 'import fcntl; fcntl.lockf(open(\"lock\", \"w\"), 6)']
held = subprocess.run(other, capture_output=True).returncode; f.close(); print(held, subprocess.run(other).returncode)").prints("1 0");
        // A child keeps the first descriptor open for longer than its parent does.
        way.python("import fcntl, os, subprocess, time
first = open('lock', 'w'); fcntl.lockf(first, fcntl.LOCK_EX); child = subprocess.Popen('cat', stdin=-1, stdout=first); first.close()
second = open('lock', 'w'); fcntl.lockf(second, fcntl.LOCK_EX); child.communicate(); time.sleep(0.05)
print(subprocess.run(['python3', '-c', 'import fcntl; fcntl.lockf(open(\"lock\", \"w\"), 6)'], capture_output=True).returncode)").prints("1");
        way.inside("flock lock sh -c 'touch held; sleep 0.2' & until test -e held; do :; done; flock -w 20 lock echo next").prints("next");
        way.outside("via -c 'cat fifo' & echo through > fifo; wait").prints("through");
        let server = "import socket; s = socket.socket(1); s.bind('sock'); s.listen(); print(s.getsockname(), flush=True); [s.accept()[0].send(b'hi') for _ in 'ab']";
        let client = "python3 -c \"import socket; s = socket.socket(1); s.connect('sock'); print(s.recv(9))\"";
        way.outside(&format!("via -c {} > /tmp/name & await test -s /tmp/name; {client}; via -c {}; wait; cat /tmp/name", quote(&format!("python3 -c {}", quote(server))), quote(client)))
            .prints("b'hi'\nb'hi'\nsock");
    });
}

#[test]
fn files_move_and_link_across_the_mount_and_in_a_linked_worktree() {
    let files = "git init -q; git config user.email a@example.test; git config user.name a; echo x > a; git add a; git commit -qm a";
    Setup::files(files).both_modes(Entry::Shim, User::Dev, |way| {
        way.inside("git worktree add -q side; cd side; rm a; echo y > b; git add -A; git commit -qm b; git status --short; git -C .. status --short").prints("?? side/");
        way.inside("mkdir -p /tmp/in/deep; echo t > /tmp/in/deep/f; mv /tmp/in .; mv in/deep/f g; cp g in; mv in /tmp/out; cat g /tmp/out/g").prints("t\nt");
        way.python("import errno, os
os.makedirs(cache := os.path.expanduser('~/.cache/store')); open(cache + '/f', 'w').write('c')
try: os.link(cache + '/f', 'linked')
except OSError as error: print(errno.errorcode[error.errno])
os.link('g', 'h'); print(os.path.samefile('g', 'h'), os.stat('g').st_nlink)").prints("EXDEV\nTrue 2");
    });
}

#[test]
fn a_huge_tree_costs_the_daemon_no_descriptors() {
    let folders = if is_thorough() { 20 } else { 2 };
    let files = format!(
        "git init -q; python3 -c 'import os
for folder in range({folders}): os.mkdir(f\"d{{folder}}\"); [os.mknod(f\"d{{folder}}/{{name}}\") for name in range(5000)]'"
    );
    let count = folders * 5000;
    Setup::files(&files).both_modes(Entry::Run, User::Root, |way| {
        way.outside("ulimit -n 200; via -c 'git status -uall --short | wc -l; find d* -type f -size 0 | wc -l; rm -rf d*; ls'").prints(&format!("{count}\n{count}"));
        way.outside("agentsh trash list | wc -l").prints(&(count + folders).to_string());
    });
}

#[test]
fn random_operations_give_the_same_results_everywhere() {
    let seeds = if is_thorough() { "1 2 3 4" } else { "1 2" };
    let shuffle = |way: &Way, options: &str| {
        let script = format!(
            "for seed in {seeds}; do (cd $seed; python3 /opt/test/shuffle.py $seed 1200 {options}); done"
        );
        way.inside(&script).ok().stdout.clone()
    };
    let same = |ours: &str, native: &str| {
        let first = ours.lines().zip(native.lines()).find(|(ours, native)| ours != native);
        assert_eq!((first, ours.len()), (None, native.len()));
    };
    // What is there before the command starts goes to the trash, and what it makes itself does not.
    let files = format!(
        "for seed in {seeds}; do mkdir $seed; (cd $seed; python3 /opt/test/shuffle.py 9$seed 400 --no-links >/dev/null); done"
    );
    let setup = Setup::files(&files);
    for user in [User::Root, User::Dev] {
        let native = setup.way(Entry::Native, user);
        let (results, tree) = (shuffle(&native, ""), native.outside(TREE).stdout);
        assert!(results.matches("None\n").count() > 250 && tree.lines().count() > 10, "{results}");
        for (entry, mode) in
            [(Entry::Run, Mode::Full), (Entry::Exec, Mode::Full), (Entry::Run, Mode::Landlock)]
        {
            println!("-- {entry:?} as {user:?} in {mode:?}");
            let way = setup.way_in(entry, user, mode);
            same(&shuffle(&way, ""), &results);
            same(&way.outside(TREE).stdout, &tree);
        }
    }
    let (native, review) = (setup.way(Entry::Native, User::Dev), setup.way(Entry::Native, User::Dev));
    review.machine.root("chmod 666 /dev/fuse || mknod -m 666 /dev/fuse c 10 229; sed -i 's/exec bash/exec agentsh run -q --review -- bash/' /opt/test/bin/via").ok();
    let before = review.outside(TREE).stdout;
    same(&shuffle(&review, "--no-links"), &shuffle(&native, "--no-links"));
    same(&review.outside(TREE).stdout, &before);
    review.outside("agentsh review apply").ok();
    same(&review.outside(TREE).stdout, &native.outside(TREE).stdout);
}

#[test]
fn a_folder_that_is_called_deleted_is_not_taken_for_another() {
    let policy = "extends: agent-default\nfile_rules: [{name: shut, paths: /workspace/shut/*, operations: read, decision: deny}]";
    let files = "mkdir shut open {shut,open}' (deleted)'; echo SECRET > shut/key; echo fine > open/key";
    Setup { policy, files, ..Setup::default() }.both_modes(Entry::Run, User::Root, |way| {
        let fetch = |name: &str| format!("cd '{name} (deleted)'; mv ../{name}/key key && cat \"$PWD/key\"");
        way.inside(&fetch("open")).prints("fine");
        way.refuses(&fetch("shut"), "shut");
    });
}

#[test]
fn a_redirect_sends_a_file_elsewhere() {
    let policy = "extends: agent-default
file_rules:
  - {name: flat, paths: [/srv/**, /workspace/*.log], decision: redirect, redirect_to: /workspace/flat}
  - {name: tree, paths: /etc/app/**, operations: [write, create], decision: redirect, redirect_to: /tmp/tree, preserve_tree: true}
  - {name: nowhere, paths: /mnt/**, decision: redirect, redirect_to: /usr}";
    Setup { policy, files: "echo SECRET > old.log", ..Setup::default() }.both_modes(Entry::Run, User::Dev, |way| {
        way.inside("echo a > /srv/no/such/a; echo b > b.log; echo c >> b.log; cat b.log /srv/a; echo d > /etc/app/x/d; echo e > e").prints("b\nc\na");
        way.outside("ls . flat; cat /tmp/tree/etc/app/x/d").prints(".:\ne\nflat\nold.log\n\nflat:\na\nb.log\nd");
        way.inside("cat /etc/app/x/d").exits(1).says("No such file");
        way.refuses("echo x > /mnt/x", "default-deny-files");
        way.refuses("ln old.log other && cat other", "flat");
        assert_eq!(way.events("--type file_redirected --order asc")[0]["path"], "/srv/no/such/a -> /workspace/flat/a");
    });
}
