//! Any text, read as each kind of lock file, gives packages that are fit to show, or a cause.
#![no_main]

const NAMES: [&str; 9] = [
    "package-lock.json",
    "pnpm-lock.yaml",
    "yarn.lock",
    "bun.lock",
    "pylock.toml",
    "Cargo.lock",
    "uv.lock",
    "poetry.lock",
    "requirements.txt",
];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    for name in NAMES {
        match agentsh_packages::locks::parse(name, &text) {
            Ok(packages) => assert!(packages.iter().all(|it| !it.to_string().contains(char::is_control))),
            Err(cause) => assert!(!cause.to_string().is_empty()),
        }
    }
});
