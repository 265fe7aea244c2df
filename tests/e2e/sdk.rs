//! The published SDKs, unmodified. The checks are in `fixtures/sdk_checks.py`, and serve both.

use std::process::Command;
use std::sync::LazyLock;

use crate::harness::Machine;
use crate::packaging::{built, output};

static TARBALL: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let out = tempfile::tempdir().unwrap();
    std::fs::read(crate::packaging::pack("tarball", out.path())).unwrap()
});

/// Runs a scenario on a machine that has the SDKs and our tarball, and no agentsh.
#[track_caller]
fn play(sdk: &str, scenario: &str) {
    let sdks = built().with_file_name("sdks");
    assert!(sdks.join("installed").exists(), "{sdks:?} lacks the SDKs; run scripts/install-sdks");
    let mut machine = Machine::new();
    // A scenario provisions several times, and installs packages.
    machine.deadline *= 3;
    machine.uninstall();
    output(Command::new("cp").arg("-a").arg(sdks).arg(machine.path("/run/sdks")));
    std::fs::write(machine.path("/run/sdks/agentsh.tar.gz"), &*TARBALL).unwrap();
    let ran = machine
        .root(&format!("PYTHONPATH=/run/sdks/python python3 -B /opt/test/sdk_checks.py {sdk} {scenario}"));
    assert!(ran.code == 0, "{}{}", ran.stdout, ran.stderr);
    print!("{}", ran.shows("every check passed").stdout);
}

#[test]
fn the_python_sdk_downloads_us_and_its_policies_hold() {
    play("python", "policies");
}

#[test]
fn the_typescript_sdk_downloads_us_and_its_policies_hold() {
    play("typescript", "policies");
}

#[test]
fn the_python_sdk_uploads_us_and_each_providers_defaults_hold() {
    play("python", "providers");
}

#[test]
fn the_typescript_sdk_uploads_us_and_each_providers_defaults_hold() {
    play("typescript", "providers");
}

#[test]
fn a_pydantic_ai_agent_works_and_is_refused_through_the_toolset() {
    play("python", "agent");
}
