//! Registry discovery, with fake clients on a `PATH` of their own.
#![cfg(test)]

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use agentsh_packages::registries::Registries;
use agentsh_policy::network::RegistryRecord;
use tempfile::TempDir;

const NPM: &str = r#"echo >> "$HOME/asked"
echo '{"registry": "https://me:secret@NPM.test/x", "@corp:registry": "http://[::1]:4873", "proxy": "http://p.test"}'"#;
const NPM_HOSTS: [&str; 2] = ["npm.test:443", "[::1]:4873"];

struct Home(TempDir);

impl Home {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn file(&self, name: &str, text: &str) -> &Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
        self
    }

    fn program(&self, name: &str, script: &str) -> &Self {
        self.file("draft", &format!("#!/bin/sh\n{script}\n"));
        // Were this process to write it, another test's fork could hold it open and make it busy.
        let install = Command::new("install").arg("-D").args([self.path("draft"), self.path(name)]).status();
        assert!(install.unwrap().success());
        self
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    fn registries(&self) -> Registries {
        let path = ["node_modules/.bin", "venv/bin", "bin"].map(|folder| self.path(folder));
        let variables = [
            ("PATH".into(), std::env::join_paths(path).unwrap()),
            ("HOME".into(), self.0.path().into()),
            ("npm_execpath".into(), "npx".into()),
            ("npm_config_registry".into(), "https://project.test".into()),
        ];
        Registries::with_environment(self.path("registries.yml"), variables)
    }
}

fn hosts(registries: &Registries, ecosystem: &str) -> Vec<String> {
    registries.hosts(ecosystem).iter().map(ToString::to_string).collect()
}

/// A sparse index that answers one request.
fn index(status: &'static str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
        let body = r#"{"dl": "https://files.test/{crate}", "api": "https://api.test"}"#;
        let _ = write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    });
    address
}

#[test]
fn a_client_is_asked_once_and_its_answer_recorded_without_credentials() {
    let home = Home::new();
    let registries = home.program("bin/npm", NPM).registries();
    assert!(registries.known("npm").is_none());
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(hosts(&registries, "npm"), NPM_HOSTS));
        }
    });
    assert_eq!(registries.known("npm").unwrap()[1].host, "::1");
    assert_eq!(hosts(&home.registries(), "npm"), NPM_HOSTS);
    assert_eq!(home.read("asked"), "\n");
    assert!(!home.read("registries.yml").contains("secret"));
}

#[test]
fn the_file_wins_and_an_edit_is_noticed() {
    let home = Home::new();
    let registries = home.program("bin/npm", NPM).file("registries.yml", "npm: Mirror.test").registries();
    assert_eq!(hosts(&registries, "npm"), ["mirror.test:443"]);
    home.file("registries.yml", "npm: []");
    assert!(registries.known("npm").is_none() && hosts(&registries, "npm").is_empty());
    home.file("registries.yml", "");
    assert_eq!(hosts(&registries, "npm"), NPM_HOSTS);
}

#[test]
fn a_refresh_replaces_one_entry_and_keeps_the_rest() {
    let home = Home::new();
    home.program("bin/npm", NPM).file("registries.yml", "npm:\n  - old.test\n# Ours\ngo: go.test # kept");
    assert_eq!(home.registries().refresh("npm").unwrap().len(), 2);
    assert_eq!(
        home.read("registries.yml"),
        "npm: [\"npm.test:443\", \"[::1]:4873\"]\n# Ours\ngo: go.test # kept\n"
    );

    let registries = home.file("registries.yml", r#"{"go": ["go.test"]}"#).registries();
    assert_eq!(hosts(&registries, "npm"), NPM_HOSTS);
    assert_eq!(registries.refresh("go").unwrap()[0].host, "go.test");
    assert!(registries.refresh("nmp").unwrap_err().to_string().contains("did you mean `npm`"));
}

#[test]
fn a_broken_file_grants_nothing_and_is_left_alone() {
    for text in
        ["go: go.test\nnmp: a.test\n", "go: go.test\nnpm: ['*.test']\n", "go: go.test\nnpm: a.test:0\n"]
    {
        let home = Home::new();
        let registries = home.program("bin/npm", NPM).file("registries.yml", text).registries();
        assert!(registries.check().unwrap_err().to_string().contains("registries.yml:2: "), "{text}");
        assert!(hosts(&registries, "go").is_empty() && hosts(&registries, "npm").is_empty());
        assert!(registries.refresh("npm").is_err());
        assert_eq!(home.read("registries.yml"), text);
        home.file("registries.yml", "go: go.test");
        assert_eq!(hosts(&registries, "go"), ["go.test:443"]);
    }
}

#[test]
fn a_file_that_breaks_later_keeps_its_last_good_hosts() {
    let home = Home::new();
    let registries = home.file("registries.yml", "go: go.test").registries();
    assert_eq!(hosts(&registries, "go"), ["go.test:443"]);
    home.file("registries.yml", "go: [other.test");
    assert_eq!(hosts(&registries, "go"), ["go.test:443"]);
    home.file("registries.yml", "go: other.test");
    assert_eq!(hosts(&registries, "go"), ["other.test:443"]);
}

#[test]
fn an_answer_that_cannot_be_recorded_is_kept_in_memory() {
    let home = Home::new();
    let registries = home.program("bin/npm", NPM).file("registries.yml", "# Ours").registries();
    fs::set_permissions(home.path("registries.yml"), Permissions::from_mode(0o444)).unwrap();
    assert_eq!([hosts(&registries, "npm"), hosts(&registries, "npm")], [NPM_HOSTS; 2]);
    assert_eq!([home.read("asked"), home.read("registries.yml")], ["\n", "# Ours"]);
}

#[test]
fn a_client_that_appears_later_is_run_only_by_a_refresh() {
    let home = Home::new();
    let registries = home.program("bin/gem", "echo https://gems.test; exit 1").registries();
    assert!(hosts(&registries, "npm").is_empty() && hosts(&registries, "rubygems").is_empty());
    assert_eq!(registries.settle(&["npm", "rubygems"]).len(), 1);
    home.program("bin/npm", NPM);
    assert!(hosts(&home.registries(), "npm").is_empty() && !home.path("asked").exists());
    assert_eq!(registries.refresh("npm").unwrap().len(), 2);
}

#[test]
fn a_client_that_hangs_is_given_up() {
    let error = Home::new().program("bin/gem", "exec /bin/sleep 600").registries().refresh("rubygems");
    assert!(error.unwrap_err().to_string().contains("no answer"));
}

#[test]
fn a_project_has_no_say() {
    let home = Home::new();
    home.program("node_modules/.bin/gem", "echo https://project.test").file("venv/pyvenv.cfg", "");
    home.program("venv/bin/gem", "echo https://project.test");
    home.program("bin/gem", r#"pwd > "$HOME/folder"; echo "${npm_config_registry:-https://gems.test}""#);
    assert_eq!(hosts(&home.registries(), "rubygems"), ["gems.test:443"]);
    assert!(home.read("folder").starts_with("/proc"));
}

#[test]
fn conda_gradle_and_the_toolchain_managers_are_understood() {
    let home = Home::new();
    home.program("bin/micromamba", r#"echo '{"channels": ["https://conda.test/a/noarch", "file:///x"]}'"#);
    home.program("bin/gradle", "echo https://central.test/m2/; echo 'See https://help.test'");
    home.file(".gradle/init.d/a.gradle", "// 'https://old.test'\nmaven { url 'https://corp.test:8443/m2' }");
    home.program("bin/node", "echo https://node.test/v1/headers.tar.gz").file(
        ".rustup/toolchains/stable/lib/rustlib/multirust-channel-manifest.toml",
        "date = \"1\"\nurl = \"https://rust.test/dist/a.tar.gz\"",
    );
    let registries = home.registries();
    assert_eq!(hosts(&registries, "conda"), ["conda.test:443"]);
    assert_eq!(hosts(&registries, "gradle"), ["corp.test:8443", "central.test:443"]);
    assert_eq!(hosts(&registries, "toolchains"), ["rust.test:443", "node.test:443"]);
}

#[test]
fn each_clients_answer_is_understood() {
    let home = Home::new();
    home.program("bin/go", "echo 'https://a.test,b.test|direct'; echo sum.test+01+key");
    home.program("bin/gem", "echo '*** CURRENT SOURCES ***'; echo; echo https://gems.test/");
    home.program("bin/apt-get", "echo http://apt.test/a; echo http://apt.test/b; echo file:///debs");
    home.program("bin/pip", "exit 1").program("bin/python3", "echo https://py.test/simple; echo /wheels");
    home.program("bin/mvn", r#"echo "Maven home: $HOME/maven""#).file(
        ".m2/settings.xml",
        "<!-- <url>http://old.test</url> --><mirrorOf>*</mirrorOf><url>\n https://mvn.test/a </url><url>http://0.0.0.0/</url>",
    );
    let registries = home.registries();
    assert_eq!(hosts(&registries, "go"), ["a.test:443", "b.test:443", "sum.test:443"]);
    assert_eq!(hosts(&registries, "rubygems"), ["gems.test:443"]);
    assert_eq!(hosts(&registries, "apt"), ["apt.test:80"]);
    assert_eq!(hosts(&registries, "pypi"), ["py.test:443"]);
    assert_eq!(hosts(&registries, "maven"), ["mvn.test:443"]);
}

#[test]
fn cargos_default_index_is_read_from_cargo_with_its_download_host() {
    for (status, complete) in [("200 OK", true), ("503 Busy", false)] {
        let (home, index) = (Home::new(), index(status));
        let found =
            hosts(&home.program("bin/cargo", &format!("# sparse+http://{index}/")).registries(), "cargo");
        assert_eq!((&found[0], found.contains(&"files.test:443".to_owned())), (&index, complete));
    }
}

#[test]
fn cargos_cached_config_counts_only_for_an_index_that_wants_a_token() {
    for (status, download) in [("200 OK", "files.test:443"), ("401 Unauthorized", "cached.test:443")] {
        let (home, index) = (Home::new(), index(status));
        let config = format!(
            "source.crates-io.replace-with = 'corp'\nsource.corp.registry = 'sparse+http://{index}/'"
        );
        home.program("bin/cargo", "").file(".cargo/config.toml", &config);
        home.file(".cargo/registry/index/127.0.0.1-0123/config.json", r#"{"dl": "https://cached.test"}"#);
        assert_eq!(hosts(&home.registries(), "cargo"), [&index, download]);
    }
}
