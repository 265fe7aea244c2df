//! Package clients, which get a grant to read their own settings with the mirror's token in them.
//!
//! This knows a client by its command line. Whether the files that it names are the real ones is for the
//! supervisor to find out.

use agentsh_base::path::basename;
use agentsh_base::text::is_in;

use crate::environment;

pub const PIP: &str = "pip";
pub const GRANTS: [&str; 9] = ["npm", PIP, "uv", "poetry", "conda", "cargo", "go", "maven", "gem"];

/// By the name of the program's file.
const NATIVE: [(&str, &str); 7] = [
    ("pnpm", "npm"),
    ("bun", "npm"),
    ("uv", "uv"),
    ("cargo", "cargo"),
    ("go", "go"),
    ("mamba", "conda"),
    ("micromamba", "conda"),
];
/// By the start of the interpreter's name, and the end of the script's path.
const SCRIPTS: [(&str, &str, &str); 6] = [
    (
        "node",
        "/npm/bin/npm-cli.js /npm/bin/npx-cli.js /bin/pnpm.cjs /bin/pnpm.mjs /bin/pnpx.cjs /bin/pnpx.mjs",
        "npm",
    ),
    ("node", "/bin/yarn.js /corepack/dist/pnpm.js /corepack/dist/pnpx.js /corepack/dist/yarn.js", "npm"),
    ("python", "/bin/poetry", "poetry"),
    ("python", "/bin/pdm /bin/pipenv", PIP),
    ("python", "/bin/conda /condabin/conda", "conda"),
    ("ruby", "/bin/gem /bin/bundle /bin/bundler /exe/bundle", "gem"),
];
const INTERPRETERS: [&str; 4] = ["node", "python", "ruby", "java"];
const MAVEN_MAIN: &[u8] = b"org.codehaus.plexus.classworlds.launcher.Launcher";

/// As the first word, these print the settings or run other code in the client's own process.
const SHOWING: &str = "c conf config debug env get token completion";
/// The grant is for fetching. These would use the login to change what a registry holds.
const PUBLISHING: &str = "adduser deploy deploy:deploy deploy:deploy-file deprecate dist-tag login logout owner \
    publish release:perform unpublish upload yank";
/// With any other first word, bun is a runtime.
const BUN_FETCHING: &str = "a add audit ci i info install outdated remove rm update x";
/// Options of node's that load no code, by how they begin.
const NODE_OPTIONS: &str = "--max-old-space-size --max_old_space_size --max-semi-space-size --max-http-header-size \
    --no-warnings --no-deprecation --disable-warning --dns-result-order --use-openssl-ca --use-system-ca \
    --openssl-legacy-provider --enable-source-maps --no-network-family-autoselection --experimental-vm-modules";
/// The lines of the script that starts pip, as its versions write it.
const PIP_SCRIPT: [&str; 10] = [
    "import re",
    "import sys",
    "from pip._internal.cli.main import main",
    "if __name__ == '__main__':",
    r"sys.argv[0] = re.sub(r'(-script\.pyw|\.exe)?$', '', sys.argv[0])",
    "sys.argv[0] = sys.argv[0].removesuffix('.exe')",
    "if sys.argv[0].endswith('.exe'):",
    "sys.argv[0] = sys.argv[0][:-4]",
    "sys.exit(main())",
    "' '''",
];

/// What must hold, besides that the program itself is an installed one.
#[derive(Debug, PartialEq, Eq)]
pub enum Proof {
    /// This file or folder is part of an installed program too.
    Installed(Vec<u8>),
    /// This is pip's stock script. Each virtual environment has one of its own.
    PipScript(Vec<u8>),
    /// Python would find no other `pip`, and nothing to run at start-up, in this folder.
    NoShadows(Vec<u8>),
    /// pip itself has started it, to install what a build needs.
    StartedByPip,
}

#[derive(Debug, PartialEq, Eq)]
pub struct ClientProfile {
    pub grant: &'static str,
    pub proofs: Vec<Proof>,
}

/// Whether a file of this name could be taken for a client or its interpreter, so that it matters who made it.
pub fn has_program_name(path: &[u8]) -> bool {
    let name = basename(path);
    let is_interpreter = |known: &&str| {
        name.strip_prefix(known.as_bytes()).is_some_and(|rest| {
            rest == b"js" || rest.iter().all(|byte| byte.is_ascii_digit() || *byte == b'.')
        })
    };
    NATIVE.iter().any(|(known, _)| known.as_bytes() == name)
        || INTERPRETERS.iter().any(is_interpreter)
        || matches!(name.first(), Some(b'n' | b'p' | b'y' | b'c' | b'g' | b'b'))
            && SCRIPTS.iter().any(|(_, ends, _)| ends.split(' ').any(|end| path.ends_with(end.as_bytes())))
}

pub fn is_pip_script(content: &[u8]) -> bool {
    let text = String::from_utf8_lossy(content).replace('"', "'");
    let is_stock = |line: &str| {
        line.is_empty()
            || line.starts_with('#')
            || line.starts_with("'''exec' ")
            || PIP_SCRIPT.contains(&line)
    };
    text.contains(PIP_SCRIPT[2]) && text.split(['\n', '\r']).map(str::trim).all(is_stock)
}

fn is_harmless_to_node(option: &[u8]) -> bool {
    NODE_OPTIONS.split(' ').any(|known| option.starts_with(known.as_bytes()))
}

/// The client that `program` would be with these arguments. `resolve` follows the symlinks in a script's path.
pub fn recognise(
    program: &[u8],
    argv: &[Vec<u8>],
    resolve: &dyn Fn(&[u8]) -> Option<Vec<u8>>,
) -> Option<ClientProfile> {
    let (name, args) = (basename(program), argv.get(1..)?);
    if !has_program_name(program) {
        return None;
    }
    let (client, args) = match NATIVE.iter().find(|(known, _)| known.as_bytes() == name) {
        Some(&(_, grant)) => (ClientProfile { grant, proofs: Vec::new() }, args),
        None if name == b"java" => maven(args)?,
        None => interpreted(name, args, resolve)?,
    };
    let mut words = args.iter().filter(|word| !word.starts_with(b"-"));
    let first = words.next().map_or(&[][..], Vec::as_slice);
    // With no package named, `npm init` runs a module of the caller's choice.
    let runs_code = if name == b"bun" {
        !is_in(BUN_FETCHING, first) || args.first().is_some_and(|word| word != first)
    } else {
        is_in("init innit create", first) && words.next().is_none()
            || client.grant == "gem" && is_in("exec e console", first)
    };
    let is_fetching = !runs_code && !is_in(SHOWING, first) && !args.iter().any(|it| is_in(PUBLISHING, it));
    is_fetching.then_some(client)
}

fn interpreted<'a>(
    interpreter: &[u8],
    args: &'a [Vec<u8>],
    resolve: &dyn Fn(&[u8]) -> Option<Vec<u8>>,
) -> Option<(ClientProfile, &'a [Vec<u8>])> {
    let is_python = interpreter.starts_with(b"python");
    let is_harmless = |option: &&Vec<u8>| match option.strip_prefix(b"-") {
        Some(letters) if is_python => !letters.is_empty() && letters.iter().all(|it| b"BEIPsu".contains(it)),
        _ => is_harmless_to_node(option),
    };
    let pip = |proof| ClientProfile { grant: PIP, proofs: vec![proof] };
    let (script, rest) = args[args.iter().take_while(is_harmless).count()..].split_first()?;
    let name = basename(script);
    match (script.as_slice(), rest) {
        (b"-m", [module, rest @ ..]) if is_python && module == b"pip" => {
            Some((pip(Proof::NoShadows(b".".to_vec())), rest))
        }
        (b"-mpip", _) if is_python => Some((pip(Proof::NoShadows(b".".to_vec())), rest)),
        ([b'-', ..], _) => None,
        _ if is_python && name == b"__pip-runner__.py" => Some((pip(Proof::StartedByPip), rest)),
        _ if is_python && (name == b"pip" || name.starts_with(b"pip3")) => {
            Some((pip(Proof::PipScript(script.clone())), rest))
        }
        _ => {
            let real = resolve(script)?;
            let &(_, _, grant) = SCRIPTS.iter().find(|(known, ends, _)| {
                interpreter.starts_with(known.as_bytes())
                    && ends.split(' ').any(|end| real.ends_with(end.as_bytes()))
            })?;
            Some((ClientProfile { grant, proofs: vec![Proof::Installed(script.clone())] }, rest))
        }
    }
}

fn maven(args: &[Vec<u8>]) -> Option<(ClientProfile, &[Vec<u8>])> {
    let (options, rest) = args.split_at(args.iter().position(|word| word == MAVEN_MAIN)?);
    let (mut options, mut proofs) = (options.iter(), Vec::new());
    while let Some(option) = options.next() {
        let place =
            ["-Dclassworlds.conf=", "-Dmaven.home="].iter().find_map(|it| option.strip_prefix(it.as_bytes()));
        if let Some(place) = if option == b"-classpath" { Some(options.next()?.as_slice()) } else { place } {
            proofs.push(Proof::Installed(place.to_vec()));
        } else if !["-D", "-Xm", "-Xss", "-XX:", "--add-opens=", "--enable-native-access="]
            .iter()
            .any(|start| option.starts_with(start.as_bytes()))
        {
            return None;
        }
    }
    (proofs.len() == 3).then(|| (ClientProfile { grant: "maven", proofs }, &rest[1..]))
}

/// What the variables that make a program load other code call for. `None` if they rule a grant out.
pub fn proofs_for(program: &[u8], variables: &[Vec<u8>]) -> Option<Vec<Proof>> {
    let is = |interpreter: &str| basename(program).starts_with(interpreter.as_bytes());
    let (is_node, mut proofs) = (is("node") || is("pnpm") || is("bun"), Vec::new());
    // Each is looked at, since programs differ on which of two with one name counts.
    for entry in variables {
        let (name, value) = (environment::name_of(entry), environment::value_of(entry));
        let places =
            || value.split(|&byte| byte == b':').map(|it| if it.is_empty() { b"." } else { it }.to_vec());
        let installed = || places().map(Proof::Installed);
        match name {
            _ if value.is_empty() => {}
            b"LD_PRELOAD" | b"LD_AUDIT" | b"LD_LIBRARY_PATH" | b"GCONV_PATH" | b"OPENSSL_CONF" => {
                proofs.extend(installed())
            }
            b"NODE_PATH" if is_node => proofs.extend(installed()),
            b"NODE_OPTIONS" | b"BUN_OPTIONS" if is_node => {
                value
                    .split(|&byte| byte == b' ')
                    .all(|it| it.is_empty() || is_harmless_to_node(it))
                    .then_some(())?;
            }
            b"PYTHONPATH" if is("python") => proofs.extend(places().map(Proof::NoShadows)),
            b"PYTHONHOME" | b"PYTHONUSERBASE" if is("python") => proofs.extend(installed()),
            b"PYTHONINSPECT" if is("python") => return None,
            b"RUBYOPT" if is("ruby") && value.windows(2).any(|it| it == b"-r" || it == b"-I") => return None,
            b"RUBYLIB" if is("ruby") => proofs.extend(installed()),
            b"JAVA_TOOL_OPTIONS" | b"JDK_JAVA_OPTIONS" | b"_JAVA_OPTIONS" if is("java") => {
                value
                    .split(|&byte| byte == b' ')
                    .all(|it| {
                        it.is_empty()
                            || it.starts_with(b"-D")
                            || it.starts_with(b"-Xm")
                            || it.starts_with(b"-XX:")
                    })
                    .then_some(())?;
            }
            _ => {}
        }
    }
    Some(proofs)
}
