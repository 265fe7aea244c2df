//! `agentsh redact`.

use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;

use agentsh_dlp::{CustomPattern, Redactor, Scope, Secrets, Stream};
use agentsh_session::config::Config;
use anyhow::{Context, Result, anyhow};
use rustix::io::{Errno, retry_on_intr};

#[derive(clap::Args)]
pub struct RedactArgs {
    /// The config whose `dlp` section applies [default: the one that the daemon would read]
    #[arg(long, env = "AGENTSH_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Also mask what this regular expression matches, as `custom`
    #[arg(long, short = 'e', value_name = "REGEX", allow_hyphen_values = true)]
    pattern: Vec<String>,
    /// Also mask the value of this environment variable, as if a policy hid it
    #[arg(long, value_name = "NAME")]
    env: Vec<String>,
    /// Mask what would be masked in an HTTP request, not in output
    #[arg(long)]
    outbound: bool,
    /// At the end, print to stderr how many secrets of each kind were masked
    #[arg(long)]
    count: bool,
    /// Print the built-in kinds and the custom ones, and read nothing
    #[arg(long)]
    list: bool,
}

pub fn filter(args: RedactArgs) -> Result<()> {
    let mut config = Config::load(args.config.or_else(Config::discover).as_deref())?.dlp;
    for regex in &args.pattern {
        let pattern = CustomPattern::new("custom", regex).map_err(|cause| anyhow!("`{regex}`: {cause}"))?;
        config.custom_patterns.push(pattern);
    }
    if args.list {
        let mut kinds: Vec<&str> = agentsh_dlp::kinds();
        kinds.extend(config.custom_patterns.iter().map(CustomPattern::kind));
        return crate::print(kinds.join("\n"));
    }
    let secrets =
        Secrets::new(Redactor::new(&config, if args.outbound { Scope::Outbound } else { Scope::Output }));
    for name in &args.env {
        let value = std::env::var_os(name).with_context(|| format!("the variable {name} is not set"))?;
        secrets.learn(name, value.as_encoded_bytes());
        if !secrets.current().is_off()
            && secrets.current().redact(value.as_encoded_bytes()) == value.as_encoded_bytes()
        {
            say!("the value of {name} is not masked: it is too short or too ordinary");
        }
    }
    let redactor = secrets.current();
    if redactor.is_off() {
        crate::say("nothing is masked: the config says `dlp.mode: disabled`");
    }
    let mut stream = Stream::new(redactor);
    copy(&mut stream)?;
    if args.count {
        stream.found().iter().for_each(|(kind, count)| say!("{count} {kind}"));
    }
    Ok(())
}

fn copy(stream: &mut Stream) -> Result<()> {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    const IDLE: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

    let (stdin, mut stdout) = (io::stdin(), io::stdout().lock());
    let wait = |limit| retry_on_intr(|| poll(&mut [PollFd::new(&stdin, PollFlags::IN)], limit));
    let (mut input, mut output) = (vec![0; 64 << 10], Vec::new());
    let (mut released, mut ended) = (false, false);
    while !ended {
        released = !released && stream.held() > 0 && wait(Some(&IDLE))? == 0;
        if released {
            stream.release(&mut output);
        } else {
            match retry_on_intr(|| rustix::io::read(&stdin, &mut input[..])) {
                Ok(0) => {
                    stream.finish(&mut output);
                    ended = true;
                }
                Ok(length) => stream.push(&input[..length], &mut output),
                Err(Errno::AGAIN) => drop(wait(None)?),
                Err(cause) => return Err(cause).context("cannot read stdin"),
            }
        }
        match stdout.write_all(&output).and_then(|()| stdout.flush()) {
            Err(cause) if cause.kind() == ErrorKind::BrokenPipe => break,
            written => written.context("cannot write to stdout")?,
        }
        output.clear();
    }
    Ok(())
}
