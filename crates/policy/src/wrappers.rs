//! Programs whose job is to start another, and which are judged by what they start.

use agentsh_base::path::basename;

/// How a program passes control on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Launch {
    /// It does its own work.
    Nothing,
    /// It executes another program, and that exec is judged when it comes.
    Exec,
    /// It loads the file at this index of its arguments into itself, with no exec.
    Loads(usize),
    /// It runs the built-in tool named at this index of its arguments.
    Applet(usize),
}

const WRAPPERS: [&[u8]; 9] =
    [b"nice", b"nohup", b"time", b"timeout", b"setsid", b"stdbuf", b"ionice", b"taskset", b"chrt"];

/// One file that is many tools, and picks by `argv[0]`.
pub fn is_multi_call(resolved: &[u8]) -> bool {
    matches!(basename(resolved), b"busybox" | b"toybox" | b"coreutils")
}

/// Goes by the resolved file, so a symlink named `env` makes nothing a wrapper.
pub fn launch(resolved: &[u8], argv: &[Vec<u8>]) -> Launch {
    let Some((argv0, args)) = argv.split_first() else { return Launch::Nothing };
    let name = basename(if is_multi_call(resolved) { argv0 } else { resolved });
    let operand = args.iter().position(|arg| !arg.starts_with(b"-"));
    if is_multi_call(name) {
        return if operand == Some(0) { Launch::Applet(0) } else { Launch::Nothing };
    }
    if name.starts_with(b"ld") && name.windows(3).any(|part| part == b".so") {
        return loader_operand(args).map_or(Launch::Nothing, Launch::Loads);
    }
    let launches =
        if name == b"env" { env_launches(args) } else { WRAPPERS.contains(&name) && operand.is_some() };
    if launches { Launch::Exec } else { Launch::Nothing }
}

fn loader_operand(args: &[Vec<u8>]) -> Option<usize> {
    const TAKE_A_VALUE: [&[u8]; 7] = [
        b"--library-path",
        b"--inhibit-rpath",
        b"--audit",
        b"--preload",
        b"--argv0",
        b"--glibc-hwcaps-prepend",
        b"--glibc-hwcaps-mask",
    ];
    let mut at = 0;
    while args.get(at)?.starts_with(b"--") {
        at += if TAKE_A_VALUE.contains(&args[at].as_slice()) { 2 } else { 1 };
    }
    Some(at)
}

/// Whether `env` is given a command, and so does not print the environment.
fn env_launches(args: &[Vec<u8>]) -> bool {
    // Each with whether it came of a split. To split such a word again would make `-S-S-S…` quadratic.
    let mut words: Vec<(&[u8], bool)> = args.iter().rev().map(|word| (word.as_slice(), false)).collect();
    while let Some((word, is_split)) = words.pop() {
        let (letter, attached) = match word {
            [b'-', b'-', long @ ..] => {
                let mut parts = long.splitn(2, |&byte| byte == b'=');
                let name = parts.next().unwrap_or_default();
                let valued =
                    [(&b"unset"[..], b'u'), (b"chdir", b'C'), (b"argv0", b'a'), (b"split-string", b'S')];
                let found = valued.iter().find(|(full, _)| !name.is_empty() && full.starts_with(name));
                (found.map(|&(_, letter)| letter), parts.next())
            }
            [b'-', letters @ ..] => match letters.iter().position(|letter| b"uCaS".contains(letter)) {
                Some(at) => (Some(letters[at]), Some(&letters[at + 1..]).filter(|value| !value.is_empty())),
                None => (None, None),
            },
            _ if word.contains(&b'=') => (None, None),
            _ => return true,
        };
        let Some(letter) = letter else { continue };
        let (value, is_split) = attached.map(|it| (it, is_split)).or_else(|| words.pop()).unwrap_or_default();
        if letter == b'S' {
            let split = value
                .splitn(if is_split { 1 } else { usize::MAX }, u8::is_ascii_whitespace)
                .filter(|part| !part.is_empty());
            let before_comment: Vec<&[u8]> =
                split.take_while(|part| !matches!(part[0], b'#' | b'\\')).collect();
            words.extend(before_comment.into_iter().rev().map(|part| (part, true)));
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(resolved: &str, argv: &[&str]) -> Launch {
        launch(resolved.as_bytes(), &argv.iter().map(|word| word.as_bytes().to_vec()).collect::<Vec<_>>())
    }

    #[test]
    fn env_with_a_command_launches_it() {
        for argv in
            [&["env", "ls"][..], &["env", "-i", "A=1", "ls"], &["env", "-u", "A", "ls"], &["env", "-S ls -l"]]
        {
            assert_eq!(of("/usr/bin/env", argv), Launch::Exec, "{argv:?}");
        }
    }

    #[test]
    fn env_without_a_command_is_a_dump() {
        for argv in [
            &["env"][..],
            &["env", "-0"],
            &["env", "-u", "ls"],
            &["env", "--uns", "ls"],
            &["env", "-S", "A=1"],
        ] {
            assert_eq!(of("/usr/bin/env", argv), Launch::Nothing, "{argv:?}");
        }
    }

    #[test]
    fn a_long_run_of_split_options_is_read_in_one_pass() {
        let run = "-S".repeat(250_000);
        assert_eq!(of("/usr/bin/env", &["env", &format!("{run}ls")]), Launch::Exec);
        assert_eq!(of("/usr/bin/env", &["env", &format!("{run}A=1")]), Launch::Nothing);
    }

    #[test]
    fn only_the_real_file_is_a_wrapper() {
        assert_eq!(of("/usr/bin/sudo", &["env", "ls"]), Launch::Nothing);
        assert_eq!(of("/bin/busybox", &["env", "ls"]), Launch::Exec);
        assert_eq!(of("/bin/busybox", &["busybox", "nc"]), Launch::Applet(0));
        assert_eq!(of("/lib/ld-linux-x86-64.so.2", &["ld", "--argv0", "x", "/bin/su"]), Launch::Loads(2));
    }
}
