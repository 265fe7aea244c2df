//! Generates the API's types and stubs, with no need for `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto");
    let files = protox::compile(["agentsh/v1/sessions.proto", "agentsh/v1/agentsh.proto"], ["../../proto"])?;
    Ok(tonic_prost_build::configure().compile_fds(files)?)
}
