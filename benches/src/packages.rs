//! What the package check adds to `npm ci`, against a registry and advisory services on loopback.

use std::io::{
    BufRead, BufReader, Read, Write, {self},
};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::runner::{Scratch, time};
use crate::table::{Table, median};

const LABEL: &str = "package check in npm ci of 1,000";
const PACKAGES: usize = 1000;
const ROUNDS: usize = 7;
const GOAL: f64 = 1.1;

/// Each turn is a cold `agentsh run`, which has to read its cache from disk.
pub fn report(scratch: &Scratch, table: &Table<'_>) -> Result<()> {
    if !table.is_asked_for(LABEL) {
        return Ok(());
    }
    table.prepare(
        "mkdir -p ../own/package; cd ../own; echo {} > package/package.json; tar czf package.tgz package",
    )?;
    let url = serve(std::fs::read(scratch.path("own/package.tgz"))?)?;
    write_project(scratch, &url)?;
    let script = "npm ci --cache ../own/npm --no-audit --no-fund --no-update-notifier --prefer-offline";
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..=ROUNDS {
        for (scope, samples) in ["none", "all"].into_iter().zip(&mut samples) {
            let service = format!("{{options: {{url: '{url}'}}}}");
            let checks = format!(
                "{{scope: {scope}, on_failure: block, public: '*', providers: {{osv: {service}, depsdev: {service}}}}}"
            );
            std::fs::write(scratch.path("own/config.yml"), format!("package_checks: {checks}"))?;
            table.prepare("rm -rf node_modules; sync -f .")?;
            let mut run = Command::new(&scratch.agentsh);
            run.args(["run", "--mode", "landlock", "--config"]).arg(scratch.path("own/config.yml"));
            run.arg("--").args(script.split(' ')).current_dir(scratch.path("workspace")).env_clear();
            run.env("PATH", "/usr/bin:/bin")
                .env("HOME", scratch.path("own"))
                .env("AGENTSH_DATA_DIR", scratch.path("own/state"));
            samples.push(time(&mut run)?.as_secs_f64() * 1000.0);
        }
    }
    ensure!(scratch.path("own/state/package-cache").exists(), "no package was checked");
    // The first round fills both caches.
    let [without, with] = samples.map(|mut samples| median(&mut samples[1..]));
    let mark = if with / without > GOAL { "!" } else { "" };
    println!("{LABEL}: {without:.0} ms without, {with:.0} ms with, {:.2} [{GOAL:.2}]{mark}", with / without);
    table.prepare("rm -rf node_modules package*.json")
}

fn write_project(scratch: &Scratch, url: &str) -> Result<()> {
    let (mut wanted, mut locked) = (json!({}), json!({}));
    for name in (0..PACKAGES).map(|number| format!("bench-package-{number}")) {
        let tarball = format!("{url}/{name}/-/{name}-1.0.0.tgz");
        locked[format!("node_modules/{name}")] = json!({ "version": "1.0.0", "resolved": tarball });
        wanted[name] = json!("1.0.0");
    }
    locked[""] = json!({ "dependencies": wanted });
    std::fs::write(scratch.path("workspace/package.json"), locked[""].to_string())?;
    let lock = json!({ "lockfileVersion": 3, "packages": locked });
    std::fs::write(scratch.path("workspace/package-lock.json"), lock.to_string())?;
    Ok(std::fs::write(
        scratch.path("own/registries.yml"),
        "{npm: [], pypi: [], cargo: [], go: [], maven: [], rubygems: []}",
    )?)
}

fn serve(tarball: Vec<u8>) -> io::Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let url = format!("http://{}", listener.local_addr()?);
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|client| drop(answer(&client, &tarball)))
    });
    Ok(url)
}

/// Every package is the same tarball, and has nothing against it.
fn answer(mut client: &TcpStream, tarball: &[u8]) -> io::Result<()> {
    let mut reader = BufReader::new(client);
    let head: Vec<String> =
        (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length =
        head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let asked: Value = serde_json::from_reader(reader.take(length.unwrap_or(0))).unwrap_or_default();
    let found = |it: &Value| {
        let version = json!({ "versionKey": it["versionKey"], "licenses": ["MIT"], "publishedAt": "2020-01-01T00:00:00Z" });
        json!({ "request": it, "version": version })
    };
    let body = match (asked["queries"].as_array(), asked["requests"].as_array()) {
        (Some(queries), _) => json!({ "results": vec![json!({}); queries.len()] }).to_string().into_bytes(),
        (_, Some(requests)) => {
            json!({ "responses": Value::from_iter(requests.iter().map(found)) }).to_string().into_bytes()
        }
        _ => tarball.to_vec(),
    };
    let fields =
        format!("Content-Length: {}\r\nCache-Control: max-age=3600\r\nConnection: close", body.len());
    client.write_all(&[format!("HTTP/1.1 200 OK\r\n{fields}\r\n\r\n").as_bytes(), &body].concat())
}
