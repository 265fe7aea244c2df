//! What `/health` says. Anyone may ask, so it names no path, address or cause.

use agentsh_session::Engine;
use hyper::StatusCode;

/// Provisioners take any other status for a daemon that has not started, so a feed's troubles follow
/// the `ok`. A shim that has gone is a failure: provisioners then install it again, as they should.
pub fn report(engine: &Engine) -> (StatusCode, String) {
    let lost = engine.lost_shims();
    let describe = |shell: &std::path::PathBuf| {
        format!(
            "shim: gone from {}, which runs unsupervised\n",
            shell.file_name().unwrap_or_default().display()
        )
    };
    let (status, mut report) = match lost[..] {
        [] => (StatusCode::OK, "ok\n".to_owned()),
        _ => (StatusCode::SERVICE_UNAVAILABLE, lost.iter().map(describe).collect()),
    };
    for feed in engine.feeds() {
        if let troubles @ [_, ..] = &feed.troubles()[..] {
            report += &format!("threat feed {}: {}\n", feed.name, troubles.join(", "));
        }
    }
    (status, report)
}
