//! Each way to install agentsh, on a machine that has no other copy, and the daemon as process 1.

use std::path::Path;
use std::process::Command;

use crate::armed_host::package;
use crate::harness::{Machine, User, binaries, quote};

const PROJECT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
/// The packaged config names public feeds, which no test may fetch.
pub const DROP_FEEDS: &str = "sed -i '/^threat_feeds:/,$d' /etc/agentsh/config.yml";

pub fn built() -> &'static Path {
    Path::new(env!("CARGO_BIN_EXE_agentsh")).parent().unwrap()
}

#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

pub fn copy_into(machine: &Machine, folder: &Path, place: &str) {
    machine.root(&format!("mkdir {place}")).ok();
    output(Command::new("cp").arg("-r").arg(folder.join(".")).arg(machine.path(place)));
}

/// A machine without agentsh, and with the files of `folder` in /opt/dist.
fn bare_machine(folder: &Path) -> Machine {
    let machine = Machine::new();
    machine.uninstall();
    machine.root(&format!("test ! -d {PROJECT} || mount -t tmpfs none {PROJECT}")).ok();
    machine.root("echo SECRET > .env; echo hello > notes").ok();
    copy_into(&machine, folder, "/opt/dist");
    machine
}

/// Packs the programs under test as a `tarball` or a `deb`, and returns its path in `out`.
pub fn pack(kind: &str, out: &Path) -> String {
    let programs = tempfile::tempdir().unwrap();
    for program in binaries() {
        std::os::unix::fs::symlink(&program, programs.path().join(program.file_name().unwrap())).unwrap();
    }
    let mut script = Command::new(format!("{PROJECT}/scripts/package"));
    output(script.args(["--quick", "--only", kind]).args([programs.path(), out])).trim().to_owned()
}

/// The packages are those in the folder that `E2E_PACKAGES` names, if it is set.
pub fn machine_with(kind: &str) -> Machine {
    let out = tempfile::tempdir().unwrap();
    let folder = std::env::var_os("E2E_PACKAGES").unwrap_or_else(|| {
        pack(kind, out.path());
        out.path().into()
    });
    let machine = bare_machine(folder.as_ref());
    machine.root("cd /opt/dist && sha256sum --check checksums.txt").ok();
    machine
}

#[track_caller]
fn governs(machine: &Machine, shell: &str) {
    for user in [User::Root, User::Dev] {
        let ran = machine.sh(user, &format!("{shell} -c 'cat notes .env'"));
        ran.refused("deny-env-files").shows("hello");
    }
}

/// Leaves the host armed.
fn does_the_main_job(machine: &Machine) {
    machine.root("bash -c 'cat .env'").prints("SECRET");
    governs(machine, "agentsh run -- bash");
    machine.install_shim("--force");
    governs(machine, "bash");
    machine.root("sh -c 'cat notes'").prints("hello");
}

#[test]
fn the_tarball_installs_as_the_sdks_do_it() {
    let machine = machine_with("tarball");
    machine
        .root("tar -xvzf /opt/dist/agentsh_*_linux_*.tar.gz -C /tmp")
        .prints("agentsh\nagentsh-shell-shim\nagentsh-unixwrap\nagentsh-NOTICES.txt");
    machine
        .root("install /tmp/agentsh{,-unixwrap} /usr/local/bin && install /tmp/agentsh-shell-shim /usr/bin")
        .ok();
    machine.root("agentsh-unixwrap -- touch ran").exits(126).says("confines nothing");
    machine.root("test ! -e ran").ok();
    does_the_main_job(&machine);
}

#[test]
fn the_deb_leaves_the_shells_alone_and_its_removal_gives_them_back() {
    let machine = machine_with("deb");
    let shells = "stat -c '%N %a' /bin/sh /bin/bash; sha256sum /bin/sh /bin/bash; ls /bin/ | grep '\\.real$'";
    let before = machine.root(shells).stdout;
    let dpkg = "PATH=$PATH:/sbin dpkg --no-triggers";
    machine
        .root(&format!("{dpkg} --install /opt/dist/*.deb && dpkg --verify agentsh && ! pgrep agentsh"))
        .ok();
    assert_eq!(machine.root(shells).stdout, before);

    machine
        .root(
            "dpkg-deb --fsys-tarfile /opt/dist/*.deb | tar -x -C /tmp ./usr/share; cd /tmp/usr/share
            zcat man/man1/agentsh-shim-install-shell.1.gz; cat zsh/*/_agentsh fish/*/agentsh.fish",
        )
        .shows("\\-\\-force")
        .shows("#compdef agentsh")
        .shows("complete -c agentsh");
    machine
        .root(
            ". /usr/share/bash-completion/completions/agentsh
            COMP_WORDS=(agentsh shim unin) COMP_CWORD=2; _agentsh agentsh unin shim; echo $COMPREPLY",
        )
        .prints("uninstall-shell");

    machine.root(DROP_FEEDS).ok();
    does_the_main_job(&machine);
    // An upgrade keeps the host armed, and the operator's config.
    machine.root(&format!("{dpkg} --install /opt/dist/*.deb && ! grep feeds /etc/agentsh/config.yml")).ok();
    governs(&machine, "sh");

    machine.root(&format!("{dpkg} --remove agentsh && ! command -v agentsh")).ok();
    assert_eq!(machine.root(shells).stdout, before);
    machine.root("sh -c 'cat .env'").prints("SECRET");
    machine
        .root(&format!("{dpkg} --purge agentsh >&2; ls /var/lib/agentsh/events.db /etc/agentsh/*.*"))
        .says("/etc/agentsh/*.*")
        .shows("events.db");
}

/// Leaves curl only in a package, in the one repository that apt knows.
fn take_curl_away(machine: &Machine) {
    package(machine, "curl", "mkdir -p usr/bin; mv /usr/bin/curl usr/bin/");
    let script = "set -e; mkdir /srv/repository; cd /srv/repository; mv /tmp/curl.deb .
        { dpkg-deb --field curl.deb; echo Filename: ./curl.deb; stat -c 'Size: %s' curl.deb
          echo SHA256: $(sha256sum curl.deb | cut -c-64); } > Packages
        rm -f /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] file:/srv/repository ./' > /etc/apt/sources.list
        ! command -v curl";
    machine.root(script).ok();
}

/// No Docker engine is needed: the steps run on the throwaway machine, which stands for the base
/// image, and the entry point runs as process 1 of a namespace within it.
#[test]
fn the_dockerfile_gives_an_armed_image_whose_daemon_works_as_process_1() {
    let machine = machine_with("deb");
    take_curl_away(&machine);
    let mut entry_point = None;
    let dockerfile = std::fs::read_to_string(format!("{PROJECT}/packaging/Dockerfile")).unwrap();
    for (step, rest) in dockerfile.lines().filter_map(|line| line.split_once(' ')) {
        let command = serde_json::from_str::<Vec<String>>(rest).map_or_else(
            |_| format!("/bin/sh -c {}", quote(rest)),
            |words| words.iter().map(|word| quote(word)).collect::<Vec<_>>().join(" "),
        );
        match step {
            "COPY" => drop(machine.root(&format!("cd /opt/dist; cp {rest}")).ok()),
            // This machine's triggers, such as its index of man pages, only take time.
            "RUN" => drop(
                machine
                    .root(&format!("echo no-triggers >/etc/dpkg/dpkg.cfg.d/test; PATH=$PATH:/sbin {command}"))
                    .ok(),
            ),
            "ENTRYPOINT" => entry_point = Some(command),
            _ => assert!(["#", "ARG", "FROM", "USER", "WORKDIR"].contains(&step), "{step} is not tested"),
        }
    }
    machine.root(DROP_FEEDS).ok();

    let start = format!(
        "{{ unshare --pid --fork --mount-proc {}; echo $? >/tmp/status; }} >/tmp/log 2>&1 &
        await grep -q listening /tmp/log; pgrep --parent $(pgrep -x unshare) >/tmp/init",
        entry_point.unwrap()
    );
    let enter = "nsenter --target $(cat /tmp/init) --pid --mount env -C /workspace";
    machine.root(&start).ok();
    machine.root(&format!("{enter} bash -c 'cat notes .env'")).refused("deny-env-files").shows("hello");
    machine.root("curl -sf localhost:18080/health").prints("ok");
    machine.root(&format!("{enter} bash -c 'exit 7'")).exits(7);
    machine.root(&format!("{enter} bash -c 'kill 1'")).refused("self-protection");

    // An orphan becomes a child of process 1, and is gone once it has ended.
    machine
        .root(&format!(
            "{enter} setsid --fork sleep 100; await pgrep -x --parent $(cat /tmp/init) sleep >/tmp/orphan
            kill $(cat /tmp/orphan) && await test ! -e /proc/$(cat /tmp/orphan)"
        ))
        .ok();

    let stop = |kill: &str| {
        machine.root(&format!("{kill}; await test -s /tmp/status; cat /tmp/status; rm /tmp/status /tmp/log"))
    };
    stop("kill -TERM $(cat /tmp/init)").prints("0");
    machine.root("agentsh events query --direct-db --type session_destroyed").shows("session_destroyed");
    machine.root(&start).ok();
    stop("pkill -KILL --parent $(cat /tmp/init)").prints("137");
}

/// The stand-in for apt puts the library back, and the one for cargo stops the build.
#[test]
fn make_installs_libseccomp_before_it_looks_for_it() {
    let machine = Machine::new();
    copy_into(&machine, &Path::new(PROJECT).join("scripts"), "/workspace/scripts");
    std::fs::copy(format!("{PROJECT}/Makefile"), machine.path("/workspace/Makefile")).unwrap();
    let apt = "#!/bin/sh\ncase $* in *libseccomp-dev*) tar -xPf /tmp/library.tar; esac";
    machine.write("/tmp/stand-ins/apt-get", apt);
    let cargo = "#!/bin/sh\npkg-config libseccomp && ls ${LIBSECCOMP_LIB_PATH+$LIBSECCOMP_LIB_PATH/libseccomp.a} /usr/include/seccomp.h; exit 1";
    machine.write("/tmp/stand-ins/cargo", cargo);
    let remove =
        "tar --remove-files -cPf /tmp/library.tar /usr/include/seccomp.h /usr/lib/*/pkgconfig/libseccomp.pc";
    for (target, found) in [("dist", "/libseccomp.a"), ("bench", "/libseccomp.a"), ("demo", "seccomp.h")] {
        let make = format!("chmod +x /tmp/stand-ins/*; PATH=/tmp/stand-ins:$PATH make --silent {target}");
        machine.root(&format!("{remove}; {make}")).shows("Installing: libseccomp-dev").shows(found);
    }
}

fn works_alone(folder: &Path) {
    let machine = bare_machine(folder);
    machine.root("mkdir /opt/test/bin && mv /opt/dist/agentsh /opt/test/bin/").ok();
    does_the_main_job(&machine);
    machine
        .root("test $(stat -c %s /bin/bash) -lt 100000 && readelf --dynamic /bin/bash")
        .ok()
        .shows("no dynamic section");
}

#[test]
fn an_agentsh_with_no_shim_beside_it_installs_a_small_static_one() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(built().join("agentsh"), folder.path().join("agentsh")).unwrap();
    works_alone(folder.path());
}

#[test]
#[ignore = "it needs another build; `make test-git-install` runs it"]
fn the_git_install_works() {
    works_alone(&built().join("../git-install/bin"));
}

#[test]
fn the_notices_cover_what_is_linked_in() {
    let mut script = Command::new(format!("{PROJECT}/scripts/notices"));
    // Under sudo, the crates are still in the home of whoever built the tests.
    script.envs(option_env!("CARGO_HOME").map(|home| ("CARGO_HOME", home)));
    script.env("RUSTC", Path::new(env!("CARGO")).with_file_name("rustc")).env("CARGO_NET_OFFLINE", "true");
    let notices = output(&mut script);
    for part in
        ["GNU LESSER GENERAL PUBLIC LICENSE", "apt-get source glibc=2", "\nring 0.", "Tokio Contributors"]
    {
        assert!(notices.contains(part), "{part:?} is missing");
    }
    assert!(!notices.contains("\nproptest ") && !notices.contains("@VERSION@"));
}
