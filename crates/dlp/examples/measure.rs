//! The figures in docs/background/performance.md.
//!
//! ```text
//! measure speed FILE [DLP.yml]   throughput by CPU time, beside cat and grep -E
//! measure hits PATH...           every line that would change, and the rate
//! measure limits                 memory and speed on 1 GB lines and binary data
//! measure start                  the cost of first use, and of a short value
//! ```

use std::fs::{self, File};
use std::hint::black_box;
use std::io::{self, Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Instant;

use agentsh_dlp::{DlpConfig, Redactor, Scope, Secrets, Stream};
use anyhow::{Context, Result, bail, ensure};
use regex_syntax::hir::{Class, Hir, HirKind};

const CHUNK: usize = 64 << 10;
const PERSONAL: [&str; 4] = ["email", "phone", "credit_card", "ssn"];

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["speed", file, ref config @ ..] => speed(file, config),
        ["filter", ref config @ ..] => filter(config.first().copied()),
        ["hits", ref paths @ ..] => paths.iter().try_for_each(|path| hits(Path::new(path))),
        ["limits"] => limits(),
        ["start"] => {
            start();
            Ok(())
        }
        _ => bail!("usage: measure speed FILE [DLP.yml] | hits PATH... | limits | start"),
    }
}

fn stream(config: &DlpConfig) -> Stream {
    Stream::new(Arc::new(Redactor::new(config, Scope::Output)))
}

fn filter(config: Option<&str>) -> Result<()> {
    let config = match config {
        Some(file) => agentsh_policy::yaml::parse(file, &fs::read(file)?)?,
        None => DlpConfig::default(),
    };
    let (mut stream, mut input, mut output) = (stream(&config), vec![0; CHUNK], Vec::new());
    while let length @ 1.. = io::stdin().read(&mut input)? {
        stream.push(&input[..length], &mut output);
        io::stdout().write_all(&output)?;
        output.clear();
    }
    stream.finish(&mut output);
    Ok(io::stdout().write_all(&output)?)
}

/// User and system time of this process and of the children that it has waited for.
fn cpu_seconds() -> Result<f64> {
    let stat = fs::read_to_string("/proc/self/stat")?;
    let fields = stat.rsplit_once(')').context("no name in stat")?.1.split_whitespace();
    Ok(fields.skip(11).take(4).map(str::parse::<f64>).sum::<Result<f64, _>>()? / 100.0)
}

fn speed(file: &str, configs: &[&str]) -> Result<()> {
    let megabytes = fs::metadata(file)?.len() as f64 / 1e6;
    let time = |label: &str, command: &mut Command| -> Result<()> {
        let (before, mut runs) = (cpu_seconds()?, 0.0);
        while cpu_seconds()? - before < 2.0 {
            let status = command.stdin(File::open(file)?).env("LC_ALL", "C").spawn()?.wait()?;
            ensure!(matches!(status.code(), Some(0 | 1)), "{label}: {status}");
            runs += 1.0;
        }
        println!("{label:<32}{:>9.1} MB/s", megabytes * runs / (cpu_seconds()? - before));
        Ok(())
    };
    println!("{megabytes:.0} MB");
    time("cat", Command::new("cat").stdout(Stdio::null()))?;
    time("redactor", Command::new(std::env::current_exe()?).arg("filter").stdout(Stdio::null()))?;
    for config in configs {
        time(config, Command::new(std::env::current_exe()?).args(["filter", config]).stdout(Stdio::null()))?;
    }
    // With /dev/null as its output, grep would stop at the first match.
    let mut grep = Command::new("grep");
    grep.arg("-acE").stdout(Stdio::piped());
    for (_, source) in agentsh_dlp::expressions().iter().filter(|(kind, _)| !PERSONAL.contains(kind)) {
        let hir = regex_syntax::ParserBuilder::new().unicode(false).utf8(false).build().parse(source)?;
        grep.args(["-e", &posix(&hir)]);
    }
    time("grep -E", &mut grep)
}

/// The expression in grep's syntax, less what cannot occur within a line of ASCII text.
fn posix(hir: &Hir) -> String {
    let escape = |&byte: &u8| match char::from(byte) {
        '\n' => "\r".to_owned(),
        letter if r"\.[(){|*+?^$".contains(letter) => format!("\\{letter}"),
        letter => letter.to_string(),
    };
    match hir.kind() {
        HirKind::Empty => String::new(),
        HirKind::Look(_) => "$".to_owned(),
        HirKind::Literal(literal) => literal.0.iter().map(escape).collect(),
        HirKind::Class(class) => {
            let bytes = match class {
                Class::Bytes(bytes) => bytes.clone(),
                Class::Unicode(letters) => letters.to_byte_class().expect("the detectors are ASCII"),
            };
            let all = bytes.iter().flat_map(|range| range.start()..=range.end());
            let mut members: Vec<u8> = all.filter(|&byte| matches!(byte, b'\t' | b'\r'..0x7f)).collect();
            members
                .sort_by_key(|byte| b"][^-".iter().position(|odd| odd == byte).map_or(1, |place| place * 2));
            format!("[{}]", String::from_utf8_lossy(&members))
        }
        HirKind::Repetition(repeat) => {
            let most = repeat.max.map(|most| most.to_string()).unwrap_or_default();
            format!("({}){{{},{most}}}", posix(&repeat.sub), repeat.min)
        }
        HirKind::Capture(capture) => posix(&capture.sub),
        HirKind::Concat(parts) => parts.iter().map(posix).collect(),
        HirKind::Alternation(parts) => format!("({})", parts.iter().map(posix).collect::<Vec<_>>().join("|")),
    }
}

fn hits(root: &Path) -> Result<()> {
    let (mut stream, mut bytes, mut paths) = (stream(&DlpConfig::default()), 0, vec![root.to_owned()]);
    while let Some(path) = paths.pop() {
        let kind = fs::symlink_metadata(&path)?.file_type();
        if kind.is_dir() {
            paths.extend(fs::read_dir(&path)?.flatten().map(|entry| entry.path()));
        }
        let Some(text) = kind.is_file().then(|| fs::read_to_string(&path).ok()).flatten() else { continue };
        let mut output = Vec::new();
        stream.push(text.as_bytes(), &mut output);
        stream.finish(&mut output);
        bytes += text.len();
        let output = String::from_utf8_lossy(&output);
        for (at, _) in output.match_indices("[REDACTED:").filter(|_| output != text) {
            let near = &output
                [output.floor_char_boundary(at.saturating_sub(50))..output.ceil_char_boundary(at + 50)];
            println!("{}\t{near:?}", path.display());
        }
    }
    eprintln!("{}: {:.1} MB of text, {:?}", root.display(), bytes as f64 / 1e6, stream.found());
    Ok(())
}

fn limits() -> Result<()> {
    let mut noise = vec![0; 4 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let letters = noise.iter().map(|byte| {
        b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"[usize::from(byte % 64)]
    });
    let inputs = [
        ("one letter", vec![b'a'; CHUNK], 1000),
        ("base64", letters.collect(), 1000),
        ("random bytes", noise, 1000),
        ("`token=` repeated", b"token=".repeat(CHUNK), 20),
        ("`sk-` repeated", b"sk-".repeat(CHUNK), 2),
        ("`-eyJ` repeated", b"-eyJ".repeat(CHUNK), 2),
    ];
    for (label, unit, megabytes) in inputs {
        let (mut stream, mut output, before) = (stream(&DlpConfig::default()), Vec::new(), cpu_seconds()?);
        for chunk in unit.chunks(CHUNK).cycle().take(megabytes * 1_000_000 / CHUNK) {
            stream.push(chunk, &mut output);
            output.clear();
        }
        let rate = megabytes as f64 / (cpu_seconds()? - before);
        println!("{megabytes:>5} MB of {label:<20}{rate:>7.1} MB/s {:?}", stream.found());
    }
    let status = fs::read_to_string("/proc/self/status")?;
    println!(
        "{}, with 9 MB of input",
        status.lines().find(|line| line.starts_with("VmHWM")).context("no VmHWM")?
    );
    Ok(())
}

fn start() {
    fn time<T>(label: &str, runs: u32, mut work: impl FnMut() -> T) {
        let start = Instant::now();
        (0..runs).for_each(|_| drop(black_box(work())));
        println!("{label:<36}{:>9.1?}", start.elapsed() / runs);
    }
    let new = || Redactor::new(&DlpConfig::default(), Scope::Output);
    let (redactor, secrets) = (new(), Secrets::new(new()));
    let value: String = std::iter::repeat_with(fastrand::alphanumeric).take(40).collect();
    time("new redactor", 1, new);
    time("first text in the process", 1, || redactor.redact(b"hi\n"));
    time("first text of another redactor", 1, || new().redact(b"hi\n").len());
    time("first `token = `", 1, || redactor.redact(b"token = next();\n"));
    time("first `-----BEGIN`", 1, || redactor.redact(b"-----BEGIN CERTIFICATE-----\n"));
    time("a short argument", 100_000, || redactor.redact(black_box(b"--output=target/debug/main.o")));
    time("learning a value", 1, || secrets.learn("TOKEN", value.as_bytes()));
    time("learning it again", 100_000, || secrets.learn("TOKEN", value.as_bytes()));
}
