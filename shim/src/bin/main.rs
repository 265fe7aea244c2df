//! Installed as `sh` and `bash`: sends the shell to a session, or becomes the real one.
#![no_std]
#![no_main]

extern crate alloc;

mod operator;
mod runtime;

use alloc::string::ToString;
use alloc::vec;
use alloc::vec::Vec;
use core::ffi::CStr;

use agentsh_shell_shim::settings::{
    ShimSettings, {self},
};
use agentsh_shell_shim::sys::{
    Fd, KernelStat, {self},
};
use agentsh_shell_shim::wire::Encoder;
use agentsh_shell_shim::{Inherited, Lost, MARKER, ServerKind, attach, inside_session, locate};

const REFUSED: i32 = 126;
const BROKEN: i32 = 127;

struct Environment<'a>(&'a [&'a CStr]);

impl<'a> Environment<'a> {
    fn entry(&self, name: &str) -> Option<&'a CStr> {
        let has_value =
            |entry: &&CStr| matches!(entry.to_bytes().strip_prefix(name.as_bytes()), Some([b'=', _, ..]));
        self.0.iter().copied().find(has_value)
    }

    fn get(&self, name: &str) -> Option<&'a [u8]> {
        self.entry(name).map(|entry| &entry.to_bytes()[name.len() + 1..])
    }
}

fn main(argv: &[&CStr], variables: &[&CStr]) -> ! {
    if matches!(argv, [_, only] if only.to_bytes() == b"--agentsh-shim") {
        let _ = sys::write_all(1, &[MARKER.as_bytes(), b"\n"].concat());
        sys::exit(0);
    }
    let shell = real_shell(argv.first().map_or(b"sh", |name| name.to_bytes()));
    if !inside_session() && !operator::is_above_us() {
        let (settings, environment) = (read_settings(), Environment(variables));
        let session = named_session(&environment);
        let armed = settings.force || environment.get("AGENTSH_SHIM_FORCE") == Some(b"1");
        if armed || session.is_some() || sys::terminal_settings(0).is_ok() {
            supervise(&shell, argv, &environment, &settings, &session.unwrap_or_default());
        }
    }
    sys::execute(&shell, argv, variables);
    fail(REFUSED, &[b"cannot run ", &shell])
}

fn fail(status: i32, parts: &[&[u8]]) -> ! {
    let _ = sys::write_all(2, &[b"agentsh: ", parts.concat().as_slice(), b"\n"].concat());
    sys::exit(status)
}

fn basename(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or_default()
}

/// Goes by this file's own path before `argv[0]`, which a caller may set to anything.
fn real_shell(argv0: &[u8]) -> Vec<u8> {
    let own = sys::read_link(b"/proc/self/exe").unwrap_or_default();
    let beside = [&own, &b".real"[..]].concat();
    if !own.is_empty() && KernelStat::at(&beside).is_ok() {
        return beside;
    }
    let name: &[u8] = if basename(argv0).ends_with(b"bash") { b"bash" } else { b"sh" };
    let mut places = vec![[b"/bin/", name, b".real"].concat(), [b"/usr/bin/", name, b".real"].concat()];
    // Run through a link from elsewhere, on a host whose shells are their own.
    let ours = KernelStat::at(&own).ok().map(|stat| stat.identity());
    places.extend(
        (ours.is_some() && !matches!(basename(&own), b"sh" | b"bash")).then(|| [b"/bin/", name].concat()),
    );
    let found =
        places.into_iter().find(|path| KernelStat::at(path).is_ok_and(|stat| Some(stat.identity()) != ours));
    found.unwrap_or_else(|| fail(BROKEN, &[b"the real shell, ", name, b".real, is missing"]))
}

fn read_settings() -> ShimSettings {
    match sys::read_file(settings::PATH.as_bytes()) {
        Ok(text) => ShimSettings::parse(&text).unwrap_or_else(|bad| {
            fail(
                BROKEN,
                &[
                    settings::PATH.as_bytes(),
                    b":",
                    bad.number.to_string().as_bytes(),
                    b": ",
                    bad.cause.as_bytes(),
                ],
            )
        }),
        Err(sys::EFBIG) => fail(BROKEN, &[settings::PATH.as_bytes(), b": the file is larger than 64 KiB"]),
        // A file that we cannot read may well arm the host.
        Err(errno) => ShimSettings { force: errno != sys::ENOENT, ..ShimSettings::default() },
    }
}

fn named_session(environment: &Environment<'_>) -> Option<Vec<u8>> {
    environment.get("AGENTSH_SESSION_ID").map(<[u8]>::to_vec).or_else(|| {
        let path = environment.get("AGENTSH_SESSION_FILE")?;
        let id = sys::read_file(path).ok().map(|text| text.trim_ascii().to_vec()).filter(|id| !id.is_empty());
        Some(id.unwrap_or_else(|| fail(REFUSED, &[b"cannot read a session id from ", path])))
    })
}

fn supervise(
    shell: &[u8],
    argv: &[&CStr],
    environment: &Environment<'_>,
    settings: &ShimSettings,
    session: &[u8],
) -> ! {
    let caller = Inherited::capture();
    let socket = reach_daemon(environment, settings);
    // A shell starts even in a folder that has been deleted.
    let directory =
        sys::current_directory().ok().filter(|path| path.starts_with(b"/")).unwrap_or_else(|| b"/".to_vec());
    let mut start = Encoder::default();
    start.bytes(1, session).bytes(2, shell).number(5, 1);
    for word in argv {
        start.bytes(3, word.to_bytes());
    }
    start.bytes(4, &caller.describe(environment.0.iter().map(|entry| entry.to_bytes()), &directory));
    match attach(socket, &start.0, &caller, ServerKind::Daemon, false, None) {
        Ok(ending) => ending.imitate(),
        Err(Lost::Silent) => {
            fail(REFUSED, &[b"the daemon does not answer, so nothing was run; it may be stopped"])
        }
        Err(Lost::Closed) => fail(REFUSED, &[b"lost the daemon, and with it this command"]),
    }
}

fn reach_daemon(environment: &Environment<'_>, settings: &ShimSettings) -> Fd {
    // On an armed host the caller's environment has no say in which daemon answers, or starts.
    let trusted = Environment(if settings.force { &[] } else { environment.0 });
    let server = settings.server.as_deref().or(trusted.get("AGENTSH_SERVER"));
    let Some(mut sockets) = locate::candidates(server, environment.get("XDG_RUNTIME_DIR")) else {
        fail(REFUSED, &[b"the shim needs a daemon on this machine, not ", server.unwrap_or_default()])
    };
    if settings.force {
        sockets.truncate(1);
    }
    let mut connected = locate::connect(&sockets);
    if connected.is_err_and(locate::is_down)
        && sys::user_id() == 0
        && environment.get("AGENTSH_NO_AUTO") != Some(b"1")
    {
        start_daemon(&trusted, settings, server);
        connected = locate::connect(&sockets);
    }
    connected.unwrap_or_else(|errno| {
        let reason: &[u8] = if locate::is_down(errno) {
            b" is not running; start `agentsh server` as root"
        } else {
            b" cannot be reached"
        };
        fail(REFUSED, &[b"refusing to run unsupervised: the daemon at ", &sockets[0], reason])
    })
}

/// Waits until a daemon is up, or has said on stderr why it is not.
fn start_daemon(trusted: &Environment<'_>, settings: &ShimSettings, server: Option<&[u8]>) {
    let usual = [&b"/usr/local/bin/agentsh"[..], b"/usr/bin/agentsh"];
    let mut places = trusted.get("AGENTSH_BIN").into_iter().chain(settings.binary.as_deref()).chain(usual);
    let Some(binary) = places.find(|path| KernelStat::at(path).is_ok()) else { return };
    let names = ["HOME", "XDG_CONFIG_HOME", "AGENTSH_CONFIG", "AGENTSH_DATA_DIR", "AGENTSH_POLICY_NAME"];
    let address = server.map(|server| sys::c_string(&[b"AGENTSH_SERVER=", server].concat()));
    let passed: Vec<&CStr> =
        names.into_iter().filter_map(|name| trusted.entry(name)).chain(address.as_deref()).collect();
    let _ = sys::run(binary, &[c"agentsh", c"server", c"--detach"], &passed);
}
