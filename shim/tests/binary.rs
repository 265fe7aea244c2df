//! The built shim itself. Its behaviour is tested end to end, with the daemon.

use std::process::Command;

const SHIM: &str = env!("CARGO_BIN_EXE_agentsh-shell-shim");

#[test]
fn the_shim_is_static_and_under_100_kb() {
    const PT_DYNAMIC: u32 = 2;
    const PT_INTERP: u32 = 3;
    let elf = std::fs::read(SHIM).unwrap();
    assert!(elf.len() < 100_000, "{} bytes", elf.len());
    let table = u64::from_le_bytes(elf[32..40].try_into().unwrap()) as usize;
    let count = u16::from_le_bytes(elf[56..58].try_into().unwrap()).into();
    let kinds: Vec<u32> = elf[table..]
        .chunks(56)
        .take(count)
        .map(|it| u32::from_le_bytes(it[..4].try_into().unwrap()))
        .collect();
    assert!(!kinds.is_empty() && !kinds.contains(&PT_INTERP) && !kinds.contains(&PT_DYNAMIC), "{kinds:?}");
}

#[test]
fn the_shim_says_what_it_is() {
    let output = Command::new(SHIM).arg("--agentsh-shim").output().unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap().trim(), agentsh_shell_shim::MARKER);
}
