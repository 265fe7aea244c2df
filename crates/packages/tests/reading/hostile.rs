//! Files and command lines that are too large, too deep or damaged.

use std::fs;

use agentsh_packages::{Install, locks};
use fastrand::Rng;

use super::{client, read};

#[track_caller]
fn twins(name: &str, make: impl Fn(usize) -> String, allowed: usize, refused: usize, cause: &str) {
    locks::parse(name, &make(allowed)).unwrap();
    assert_eq!(
        locks::parse(name, &make(refused)).unwrap_err().to_string(),
        format!("{cause}, which is too much to check"),
        "{name}"
    );
}

#[test]
fn nesting_is_bounded() {
    let json = |depth: usize| {
        format!(
            r#"{{"packages": {{"a": {{"license": {}{}}}}}}}"#,
            "[".repeat(depth - 3),
            "]".repeat(depth - 3)
        )
    };
    twins("package-lock.json", json, 127, 128, "line 1 nests more than 127 deep");
    let toml = |depth| format!("a = {}{}", "[".repeat(depth), "]".repeat(depth));
    twins("uv.lock", toml, 80, 81, "line 1 nests more than 80 deep");
    twins(
        "Cargo.lock",
        |depth| format!("{}a = 1", "a.".repeat(depth - 1)),
        80,
        81,
        "line 1 nests more than 80 deep",
    );
}

#[test]
fn a_file_of_tiny_values_is_refused_before_it_is_parsed() {
    let json = |value: &'static str| move |count| format!(r#"{{"a": [{}0]}}"#, value.repeat(count));
    let tables = "it has more than 250000 tables and lists";
    twins("package-lock.json", json("{},"), 249_998, 249_999, tables);
    twins("package-lock.json", json("0,"), 1000, 4_000_000, "it has more than 4000000 tokens");
    let dotted = |count| (0..count).map(|at| format!("k{at}{} = 1\n", ".a".repeat(50))).collect();
    twins("poetry.lock", dotted, 100, 5001, tables);
    twins("uv.lock", |count| "\n".repeat(count), 1000, 4_000_001, "it has more than 4000000 tokens");
    assert!(locks::parse("uv.lock", &format!("a = '{}'", ".".repeat(300_000))).is_ok());
}

#[test]
fn the_number_of_packages_is_bounded() {
    let cause = "it lists more than 100000 packages";
    twins("yarn.lock", |count| "a@1:\n".repeat(count), 100_000, 100_001, cause);
    twins("a.txt", |count| "a\n".repeat(count), 1000, 100_001, cause);
    let pnpm = |count| format!("lockfileVersion: 9\npackages:\n{}", "  a@1:\n".repeat(count));
    twins("pnpm-lock.yaml", pnpm, 1000, 100_001, cause);
}

#[test]
fn a_line_of_requirements_is_bounded() {
    twins("a.txt", |size| "#".repeat(size), 1 << 20, (1 << 20) + 1, "it has a line longer than 1 MiB");
}

#[test]
fn includes_are_bounded_in_number_and_in_their_size_together() {
    let folder = tempfile::tempdir().unwrap();
    let including = |count: usize, size: u64| {
        fs::File::create(folder.path().join("b.txt")).unwrap().set_len(size).unwrap();
        fs::write(folder.path().join("a.txt"), "-r b.txt\n".repeat(count)).unwrap();
        locks::read(&folder.path().join("a.txt"))
    };
    assert_eq!(including(99, 10).unwrap(), []);
    assert!(
        including(100, 10)
            .unwrap_err()
            .to_string()
            .contains("includes more than 100 files, which is too much")
    );
    assert!(
        including(1, 64 << 20)
            .unwrap_err()
            .to_string()
            .contains("that it includes are larger than 64 MiB, which is too much")
    );
    assert!(
        including(1, (64 << 20) + 1)
            .unwrap_err()
            .to_string()
            .contains("it is larger than 64 MiB, which is too much")
    );
    assert!(
        read("a.txt", "-r a.txt")
            .unwrap_err()
            .to_string()
            .contains("includes more than 100 files, which is too much")
    );
}

#[test]
fn a_long_command_line_is_still_recognised() {
    let (letters, options) = (format!("-{} ", "z".repeat(130_000)).repeat(8), "--z y ".repeat(10_000));
    assert_eq!(client(&format!("uv {letters}{options}add a")), Some("uv"));
    assert_eq!(client(&format!("uv {letters}--z y venv")), None);
}

#[test]
fn any_command_line_is_read_and_an_install_keeps_its_arguments() {
    let starts = ["npm", "npx", "yarn", "pnpm", "bun", "uv", "cargo", "python3", "node", "corepack"];
    let words = "install add run workspace global pip exec -m -mpip -é -r -qré -- - --a=b --script +x true é npm@1 -W ";
    let (words, mut installs): (Vec<&str>, _) = (words.split(' ').collect(), 0);
    for seed in 0..2000 {
        let rng = &mut Rng::with_seed(seed);
        let mut line = vec![starts[rng.usize(..starts.len())]];
        line.extend((0..rng.usize(..6)).map(|_| words[rng.usize(..words.len())]));
        let argv: Vec<Vec<u8>> = line.iter().map(|&word| word.into()).collect();
        let Some(install) = Install::recognise(&argv[0], &argv) else { continue };
        assert_eq!(install.arguments, line[line.len() - install.arguments.len()..], "seed {seed}");
        install.routine();
        installs += 1;
    }
    assert!(installs > 200);
}

#[test]
fn a_damaged_lock_file_gives_printable_packages_or_a_cause() {
    let samples = [
        (
            "package-lock.json",
            r#"{"dependencies": {"a": {"version": "npm:b@1", "resolved": "http://r.test/b/-/b-1.tgz"}}}"#,
        ),
        ("pnpm-lock.yaml", "lockfileVersion: 9\npackages:\n  '@s/a@1(b@2)':\n    resolution: {tarball: x}\n"),
        ("yarn.lock", "\"x@npm:@s/a@^1\":\n  version \"1\"\n  resolution: \"a@npm:1\"\n"),
        ("uv.lock", "[[package]]\nname = 'a'\nversion = '1'\nsource = {registry = 'http://r.test'}\n"),
        ("bun.lock", r#"{"packages": {"a": ["@s/a@1", "http://r.test/a/-/a-1.tgz", {},],},}"#),
        ("a.txt", "a[b]==1 ; c \\\n  --hash=d\n-r e\n"),
    ];
    let noise = ["", "@", "é", "\u{2003}", "\u{1b}", "\n", "  ", ":", "/", "\"", "(", "[", "\\"];
    for seed in 0..3000 {
        let (rng, (name, sample)) = (&mut Rng::with_seed(seed), samples[seed as usize % samples.len()]);
        let mut text = sample.as_bytes().to_vec();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..text.len());
            text.splice(at..=at, noise[rng.usize(..noise.len())].bytes());
        }
        match locks::parse(name, &String::from_utf8_lossy(&text)) {
            Ok(found) => {
                assert!(found.iter().all(|it| !it.to_string().contains(char::is_control)), "seed {seed}")
            }
            Err(cause) => assert!(!cause.to_string().is_empty(), "seed {seed}"),
        }
    }
}
