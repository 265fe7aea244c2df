//! `policy keygen`, `sign` and `verify`.

use std::path::{Path, PathBuf};

use agentsh_policy::yaml;
use agentsh_signing::{PrivateKey, TrustStore, signature_file};
use anyhow::{Context, Result};
use clap::Args;
use serde_json::json;

use super::{print_json, print_line};

#[derive(Args)]
pub struct KeygenArgs {
    /// Where to write private.key.json and public.key.json
    #[arg(long, default_value = ".", value_name = "FOLDER")]
    output: PathBuf,
    /// A note on whose key it is
    #[arg(long)]
    label: Option<String>,
}

#[derive(Args)]
pub struct SignArgs {
    /// The policy's file
    file: PathBuf,
    /// The private.key.json to sign with
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// Where to write the signature [default: FILE.sig]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// A note on who signed
    #[arg(long, value_name = "NAME")]
    signer: Option<String>,
}

#[derive(Args)]
pub struct VerifyArgs {
    /// The policy's file
    file: PathBuf,
    /// The folder of trusted public keys
    #[arg(long, value_name = "FOLDER")]
    key_dir: PathBuf,
}

/// A file that is too large is read only in part, and that part must not be taken for it.
fn read(file: &Path) -> Result<Vec<u8>> {
    let text = agentsh_session::read_text(file).with_context(|| format!("cannot read {}", file.display()))?;
    yaml::check_size(&file.to_string_lossy(), &text)?;
    Ok(text)
}

pub fn keygen(args: KeygenArgs) -> Result<()> {
    print_line(PrivateKey::generate(&args.output, args.label)?.id())
}

pub fn sign(args: SignArgs) -> Result<()> {
    let signature = PrivateKey::load(&args.key)?.sign(&read(&args.file)?, args.signer);
    let output = args.output.unwrap_or_else(|| signature_file(&args.file));
    let is_output =
        |input: &&PathBuf| output.canonicalize().is_ok_and(|it| input.canonicalize().ok() == Some(it));
    if let Some(input) = [&args.file, &args.key].into_iter().find(is_output) {
        anyhow::bail!("the signature would overwrite {}", input.display());
    }
    signature.write(&output)?;
    print_line(output.display())
}

pub fn verify(args: &VerifyArgs) -> Result<()> {
    let verdict = TrustStore::load(&args.key_dir)?.verify(&args.file, &read(&args.file)?);
    let signature = verdict.with_context(|| format!("{} is not verified", args.file.display()))?;
    print_json(&json!({
        "status": "valid",
        "key_id": signature.key_id,
        "signer": signature.signer.unwrap_or_default(),
        "signed_at": signature.signed_at.unwrap_or_default(),
    }))
}
