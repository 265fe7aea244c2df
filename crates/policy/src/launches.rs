//! What a wrapper such as `env` or `timeout` will start. A session has no need to know: it judges the
//! exec when it comes.

use agentsh_base::path::basename;

/// Its options that take a value, short and long, and how many operands come before the command.
const SYNTAX: [(&str, &str, &[&str], usize); 10] = [
    ("env", "uCaS", &["unset", "chdir", "argv0", "split-string"], 0),
    ("nice", "n", &["adjustment"], 0),
    ("nohup", "", &[], 0),
    ("time", "fo", &["format", "output"], 0),
    ("timeout", "ks", &["kill-after", "signal"], 1),
    ("setsid", "", &[], 0),
    ("stdbuf", "ioe", &["input", "output", "error"], 0),
    ("ionice", "cnpPu", &["class", "classdata", "pid", "pgid", "uid"], 0),
    ("taskset", "", &[], 1),
    ("chrt", "TPD", &["sched-runtime", "sched-period", "sched-deadline"], 1),
];

#[derive(Debug, Default, PartialEq)]
pub struct Launched {
    pub argv: Vec<Vec<u8>>,
    /// What `env` sets, as `NAME=value`.
    pub variables: Vec<Vec<u8>>,
}

/// `program` is the wrapper's resolved file. `None` if it starts nothing.
pub fn launched(program: &[u8], argv: &[Vec<u8>]) -> Option<Launched> {
    let known = |name: &[u8]| SYNTAX.iter().find(|(known, ..)| known.as_bytes() == basename(name));
    let &(name, letters, options, mut operands) = known(program).or_else(|| known(argv.first()?))?;
    let mut words: Vec<Vec<u8>> = argv.iter().skip(1).rev().cloned().collect();
    let (mut variables, mut takes_options) = (Vec::new(), true);
    loop {
        let word = words.pop()?;
        let valued = match word.as_slice() {
            b"--" if takes_options => {
                takes_options = false;
                None
            }
            [b'-', b'-', long @ ..] if takes_options => {
                let mut parts = long.splitn(2, |&byte| byte == b'=');
                let given = parts.next().unwrap_or_default();
                let at = options.iter().position(|option| option.as_bytes().starts_with(given));
                at.map(|at| (letters.as_bytes()[at], parts.next()))
            }
            [b'-', short @ ..] if takes_options => {
                let at = short.iter().position(|letter| letters.as_bytes().contains(letter));
                at.map(|at| (short[at], Some(&short[at + 1..]).filter(|value| !value.is_empty())))
            }
            _ if name == "env" && word.contains(&b'=') => {
                variables.push(word.clone());
                None
            }
            _ if operands > 0 => {
                (operands, takes_options) = (operands - 1, false);
                None
            }
            _ => {
                return Some(Launched {
                    argv: [word].into_iter().chain(words.into_iter().rev()).collect(),
                    variables,
                });
            }
        };
        let Some((letter, attached)) = valued else { continue };
        let value = attached.map(<[u8]>::to_vec).or_else(|| words.pop())?;
        if letter == b'S' {
            words.extend(shlex::bytes::split(&value)?.into_iter().rev());
        }
    }
}
