//! Changes held aside, made as the overlay makes them.

use std::os::fd::AsRawFd;
use std::path::PathBuf;

use agentsh_base::text::printable_name;
use agentsh_quarantine::{Error, Held, Review};
use rustix::io::Errno;

use crate::site::{Site, VARIETY, as_both, isolated, picture, sh};

fn hold(site: &Site) -> (Held, PathBuf) {
    let held = Held::create(&site.state, &site.workspace, "s").unwrap();
    let upper = std::fs::read_link(format!("/proc/self/fd/{}", held.upper().as_raw_fd())).unwrap();
    (held, upper)
}

fn review(site: &Site) -> Review {
    Review::list(&site.state).unwrap().pop().unwrap()
}

fn changes(site: &Site) -> String {
    let word = |change: &agentsh_quarantine::Change| {
        let sign = if change.before.is_none() {
            "+"
        } else if change.after.is_none() {
            "-"
        } else {
            "~"
        };
        format!("{sign}{}{}", printable_name(&change.path), if change.conflicts { "!" } else { "" })
    };
    review(site).changes().unwrap().iter().map(word).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_copy_is_like_its_original_and_is_no_change() {
    as_both(|site| {
        site.sh(&format!("{VARIETY}\nrm twin; chmod 755 locked; echo x > locked/f; chmod 555 locked"));
        let (held, upper) = hold(site);
        held.copy_up(b"src/deep").unwrap();
        assert_eq!(sh(&upper, "find . -mindepth 1"), "./src\n./src/deep");
        assert_eq!(held.copy_up(b"missing").unwrap_err().errno(), Errno::NOENT);
        held.copy_up_tree(b"").unwrap();
        assert_eq!(picture(&upper, true), site.picture());
        site.sh("echo moved on > src/main.rs; rm -r src/deep");
        assert_eq!(held.changes(), 0);
        drop(held);
        assert_eq!(sh(&site.state, "ls review"), "");
    });
}

#[test]
fn an_apply_does_what_the_session_did_and_an_undo_reverses_it() {
    as_both(|site| {
        site.sh(&format!("{VARIETY}\nrm twin"));
        let before = picture(&site.workspace, false);
        let (held, upper) = hold(site);
        [&b"src/main.rs"[..], b"tool", b"locked"].iter().for_each(|path| held.copy_up(path).unwrap());
        held.copy_up_tree(b"src/deep").unwrap();
        [&b"src/deep"[..], b"link", b"empty", b"pipe", b"missing"]
            .iter()
            .for_each(|path| held.hide(path).unwrap());
        assert!(
            held.is_hidden(b"src/deep/er") && !held.is_hidden(b"src/deeper") && !held.is_hidden(b"missing")
        );
        sh(
            &upper,
            "echo MAIN > src/main.rs; chmod 700 tool locked; mv src/deep moved; mkdir link; echo x > link/f; ln link/f empty",
        );
        assert_eq!(
            changes(site),
            "~empty ~link +link/f ~locked +moved +moved/er +moved/er/mod.rs +moved/mod.rs -pipe \
             -src/deep -src/deep/er -src/deep/er/mod.rs -src/deep/mod.rs ~src/main.rs ~tool"
        );
        assert!(review(site).is_running());
        assert!(review(site).apply(&site.trash, true).is_err() && review(site).discard().is_err());
        drop(held);
        assert_eq!(picture(&site.workspace, false), before);
        assert_eq!(review(site).apply(&site.trash, false).unwrap().len(), 15);
        let found = site
            .sh("cat src/main.rs moved/er/mod.rs; stat -c '%a %h' tool empty; ls src; ls ../state/review");
        assert_eq!(found, "MAIN\nother\n700 1\n644 2\nmain.rs");
        site.undo().unwrap();
        assert_eq!(picture(&site.workspace, false), before);
    });
}

#[test]
fn an_apply_refuses_where_the_workspace_has_changed_since() {
    isolated(|site| {
        site.sh("mkdir gone swapped ../outside; echo old | tee edited deleted gone/f calm vanished");
        let (held, upper) = hold(site);
        [&b"edited"[..], b"calm", b"swapped", b"vanished"]
            .iter()
            .for_each(|path| held.copy_up(path).unwrap());
        [&b"deleted"[..], b"gone"].iter().for_each(|path| held.hide(path).unwrap());
        sh(&upper, "echo session | tee edited calm both swapped/f vanished");
        drop(held);
        site.sh(
            "echo user | tee edited deleted both gone/new; rm -r swapped vanished; ln -s ../outside swapped",
        );
        assert_eq!(
            changes(site),
            "~both! ~calm -deleted! ~edited! -gone -gone/f -gone/new! ~swapped! +swapped/f +vanished!"
        );
        let users = picture(&site.workspace, false);
        assert!(
            matches!(review(site).apply(&site.trash, false), Err(Error::Conflict(paths)) if paths.len() == 6)
        );
        assert_eq!(picture(&site.workspace, false), users);
        review(site).apply(&site.trash, true).unwrap();
        assert_eq!(
            site.sh("ls | xargs; cat edited swapped/f; ls ../outside"),
            "both calm edited swapped vanished\nsession\nsession"
        );
        site.undo().unwrap();
        assert_eq!(picture(&site.workspace, false), users);
    });
}

#[test]
fn a_folder_made_anew_does_not_inherit_and_a_discard_leaves_nothing() {
    as_both(|site| {
        site.sh("mkdir d ../state/outside; echo old | tee d/a d/b ../state/outside/f; ln -s ../state/outside link");
        let (before, (held, upper)) = (site.picture(), hold(site));
        assert!(held.copy_up(b"link/f").is_err() && held.copy_up(b"../state").is_err());
        held.hide(b"d").unwrap();
        sh(&upper, "mkdir -p d shut/in; echo old > d/a; chmod 0 shut");
        held.copy_up_tree(b"d").unwrap();
        assert_eq!(held.copy_up(b"d/b").unwrap_err().errno(), Errno::NOENT);
        drop(held);
        assert_eq!(changes(site), "-d/b +shut +shut/in");
        review(site).discard().unwrap();
        assert_eq!((site.picture(), &*sh(&site.state, "ls review")), (before, ""));
    });
}
