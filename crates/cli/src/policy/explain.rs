//! `policy explain`.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use agentsh_base::text::lossy;
use agentsh_policy::Context;
use agentsh_policy::question::{Answer, Enforcer, Question, file_op};
use agentsh_session::config::Config;
use agentsh_tools::policy::text::expand;
use anyhow::{Result, bail};
use clap::Args;
use serde_json::json;

use super::{SessionArgs, open, oracle, print_json};

#[derive(Args)]
#[command(after_help = "\
Operations:
  read PATH, write PATH, delete PATH    or one that rules know, such as chmod or mkdir
  exec COMMAND...                       all that follows is the command's
  connect HOST:PORT
  request METHOD URL
  push REPO REF [create|update|force|delete]
  mcp SERVER/TOOL")]
pub struct ExplainArgs {
    /// A policy's name, or its file [default: the one that a session gets]
    #[arg(long, value_name = "NAME|FILE")]
    policy: Option<String>,
    /// The program that touches the file, for rules with `programs`
    #[arg(long, value_name = "PATH")]
    program: Option<PathBuf>,
    /// Ask about a program that the agent starts, and not about its own process
    #[arg(long, requires = "agent")]
    tool_call: bool,
    /// How many programs stand between agentsh and the command
    #[arg(long, default_value = "0")]
    depth: u32,
    /// What the host's name resolves to [default: some public address]
    #[arg(long)]
    address: Option<IpAddr>,
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    setting: SessionArgs,
    #[command(subcommand)]
    operation: ExplainWords,
}

#[derive(clap::Subcommand)]
enum ExplainWords {
    #[command(external_subcommand)]
    Words(Vec<OsString>),
}

impl ExplainArgs {
    fn question(&self, words: &[Vec<u8>], context: &Context<'_>) -> Result<Question> {
        // Where there is a /workspace, it means itself.
        let path = |text: &[u8]| {
            if text.starts_with(b"/") && Path::new("/workspace").exists() {
                text.to_vec()
            } else {
                expand(text, context)
            }
        };
        let verb = words.first().map(|verb| lossy(verb).to_ascii_lowercase()).unwrap_or_default();
        let asked = match (verb.as_str(), file_op(&verb), words.get(1..).unwrap_or_default()) {
            (_, Some(op), [target]) if !target.is_empty() => {
                let program = self.program.as_deref().map(std::path::absolute).transpose()?;
                let program = program.map(|it| context.host.resolve(it.as_os_str().as_encoded_bytes()));
                Ok(Question::File { op, path: path(target), as_found: true, program })
            }
            ("exec", _, [dashes, argv @ ..]) if dashes == b"--" => Question::exec(argv.to_vec(), self.depth),
            ("exec", _, argv) => Question::exec(argv.to_vec(), self.depth),
            ("connect", _, [target]) => Question::connect(&lossy(target), self.address),
            ("request", _, [method, url]) => Question::request(&lossy(method), &lossy(url), self.address),
            ("push", _, words) => lossy(&words.join(&b' ')).parse().map(Question::Push),
            ("mcp", _, words) => lossy(&words.join(&b' ')).parse().map(Question::Call),
            _ => bail!(
                "put any options first, then one of: read PATH, write PATH, delete PATH, exec COMMAND..., connect HOST:PORT, request METHOD URL, push REPO REF, mcp SERVER/TOOL"
            ),
        };
        Ok(asked?)
    }
}

fn layer(layer: Enforcer) -> &'static str {
    match layer {
        Enforcer::Files => "file broker",
        Enforcer::Commands => "exec broker",
        Enforcer::Sockets => "socket broker",
        Enforcer::Resolver => "resolver",
        Enforcer::Proxy => "proxy",
        Enforcer::ModelGateway => "model gateway",
    }
}

pub fn explain(args: &ExplainArgs) -> Result<()> {
    let (mut config, ExplainWords::Words(words)) = (args.setting.config()?, &args.operation);
    let mut words: Vec<Vec<u8>> = words.iter().map(|word| word.as_encoded_bytes().to_vec()).collect();
    let ends_in_json =
        words.len() > 2 && words[0] != b"exec" && words.pop_if(|last| last == b"--json").is_some();
    let ask = |config: &Config| {
        open(config, args.policy.as_deref().unwrap_or_default(), &args.setting.workspace, |opened| {
            agentsh_session::consult_ledger(&opened.policy, rustix::process::geteuid().as_raw());
            Ok(oracle(config)(&opened.policy, &args.question(&words, opened.context)?)?)
        })
    };
    let mut answer = ask(&config)?;
    if config.agent.is_some() && !args.tool_call {
        config.is_for_agent = true;
        let of_tools = std::mem::replace(&mut answer, ask(&config)?).verdict.rule;
        if of_tools.decision != answer.verdict.rule.decision {
            let (decision, name, origin) = (of_tools.decision.as_str(), of_tools.name, of_tools.origin);
            answer
                .notes
                .push(format!("for the agent's tool calls it is {decision}, by rule {name} [{origin}]"));
        }
    }
    let Answer { verdict, notes, .. } = answer;
    let (rule, layer) = (&verdict.rule, layer(verdict.layer));
    if args.json || ends_in_json {
        return print_json(&json!({
            "operation": verdict.operation,
            "target": verdict.target,
            "decision": rule.decision.as_str(),
            "allowed": !rule.refuses(),
            "rule": rule.name,
            "file": rule.origin.file,
            "line": rule.origin.line,
            "message": rule.message,
            "layer": layer,
            "notes": notes,
        }));
    }
    out_line!("{}: {} {}", rule.decision.as_str(), verdict.operation, verdict.target)?;
    out_line!("  rule     {} [{}]", rule.name, rule.origin)?;
    out_line!("  layer    {layer}")?;
    (!rule.message.is_empty()).then(|| out_line!("  message  {}", rule.message)).transpose()?;
    notes.iter().try_for_each(|note| out_line!("  note     {note}"))
}
