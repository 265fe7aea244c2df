//! Which folders a session works in. `jobs/git.yml` has the everyday cases.

use crate::harness::{Entry, Setup, User};

const OUTSIDE: &str = "default-deny-files";
const REPOSITORIES: &str = "git config --global user.name Dev; git config --global user.email dev@example.test
    for name in app lib; do git init -q ~/code/$name; mkdir ~/code/$name/src; git -C ~/code/$name commit -q --allow-empty -m first; done
    echo SECRET > ~/code/lib/.env";

#[test]
fn an_added_folder_has_the_workspaces_rules_and_outlasts_the_daemon() {
    for user in [User::Root, User::Dev] {
        let way = Setup::files(REPOSITORIES).way(Entry::Exec, user);
        let id = way.outside("cut -d' ' -f2 /tmp/created").stdout.trim().to_owned();
        way.refuses("echo one > ~/code/lib/a", OUTSIDE);
        way.outside(&format!("agentsh session update {id} --add-dir /missing")).exits(1).says("/missing");
        way.inside("sleep 60 >/dev/null 2>&1 & echo $! > pid").ok();
        let add = format!("cd ~/code; agentsh session update {id} --add-dir lib --set-env KEPT=1");
        way.outside(&add).exits(1).says("still runs");
        way.inside("kill $(cat pid)").ok();
        assert!(way.outside(&add).ok().json()["added_folders"][0].as_str().unwrap().ends_with("/code/lib"));
        way.inside("echo $KEPT | tee ~/code/lib/a").prints("1");
        way.refuses("cat ~/code/lib/.env", "deny-env-files");
        way.refuses("echo x > ~/code/lib/AGENTS.md", "deny-agent-config");
        way.refuses("echo one > ~/code/app/a", OUTSIDE);
        way.inside(&format!(
            "agentsh session update {id} --add-dir ~/code/app || agentsh run --add-dir ~ -- true"
        ))
        .exits(126);

        way.machine.root("pkill -of 'agentsh server'; await eval '! pgrep agentsh >/dev/null'; agentsh server --detach").ok();
        way.inside("rm ~/code/lib/a").prints("");
        way.outside("agentsh undo >/dev/null; cat ~/code/lib/a").prints("1");
        way.inside("rm ~/code/lib/a").prints("");
        way.inside("echo later > later").prints("");
        way.outside("cd ~/code/app; agentsh undo").exits(1).says("nothing to undo");
        way.outside("cd ~/code/lib/src; agentsh changes").ok().shows("rm ");
        way.outside("cd ~/code/lib/src; agentsh undo >/dev/null; cat ../a /workspace/later")
            .prints("1\nlater");
    }
}

#[test]
fn a_new_session_takes_the_project_and_added_folders() {
    let way = Setup::files(REPOSITORIES).way(Entry::Exec, User::Dev);
    let session =
        way.outside("cd ~/code/app/src; agentsh session create --add-dir ../../lib --json").ok().json();
    assert_eq!(session["workspace"], "/home/dev/code/app");
    way.outside("cd ~/code/app/src; agentsh exec -- sh -c 'touch ../a ../../lib/b; basename $PWD'")
        .prints("src");
    way.outside("cd ~/code/app/src; agentsh run --workspace . -- touch ../c").refused(OUTSIDE);
    way.outside("cd ~/code/lib; agentsh run --workspace ../app --add-dir . -- pwd")
        .prints("/home/dev/code/lib");
    way.outside("agentsh run --review --add-dir ~/code/lib -- true").exits(1).says("review");
}

#[test]
fn no_repository_widens_a_workspace_to_a_shared_folder() {
    let way = Setup::files("mkdir -p ~/loose ~/.config/tool; echo SECRET > ~/.config/key")
        .way(Entry::Native, User::Root);
    way.outside("mkdir /etc/tool; for top in / /etc ~ ~/.config; do git init -q $top; echo {} > $top/package.json; done").ok();
    for folder in ["~/loose", "~/.config/tool", "/etc/tool", "/workspace"] {
        way.outside(&format!("cd {folder}; agentsh run -- touch here")).prints("");
        let ran = way.outside(&format!(
            "cd {folder}; agentsh run -- sh -c 'cat ~/.config/key; echo >> ../package.json'"
        ));
        ran.refused("deny-hidden-home");
    }
}

#[test]
fn a_forged_git_file_gains_no_other_repository() {
    let way = Setup::files(REPOSITORIES).way(Entry::Native, User::Dev);
    way.outside(
        "git -C ~/code/lib worktree add -q /tmp/tree; cd /tmp/tree; agentsh run -- touch ~/code/lib/.git/a",
    )
    .prints("");
    for target in [".git", ".git/worktrees/tree"] {
        let forge = format!("mkdir -p /tmp/forged; cd /tmp/forged; echo gitdir: ~/code/lib/{target} > .git");
        way.outside(&format!("{forge}; agentsh run -- touch ~/code/lib/.git/b")).refused(OUTSIDE);
    }
}

#[test]
fn the_shim_takes_the_repository_that_its_first_shell_is_in() {
    let way = Setup::files("mkdir -p /srv/app/src; git init -q /srv/app; touch mine")
        .way(Entry::Native, User::Root);
    way.machine.install_shim("--force");
    way.outside("cd /srv/app/src; bash -c 'touch ../a /workspace/b; git add ../a; git status -s'")
        .prints("A  ../a");
    way.outside("cd /srv; bash -c 'touch b'").refused(OUTSIDE);
}

#[test]
fn a_second_repository_under_the_shim_says_how_to_add_it() {
    let way = Setup::files("git init -q /srv/first; git init -q /srv/app; touch /srv/app/a")
        .way(Entry::Native, User::Root);
    way.machine.install_shim("--force");
    way.outside("cd /srv/first; bash -c 'touch a'").prints("");
    way.outside("cd /srv/app; bash -c 'git status -s'").prints("?? a");
    let ran = way.outside("cd /srv/app; bash -c 'git add a'");
    ran.refused(OUTSIDE).says("may write in /srv/first");
    let advice = ran.stderr.split('`').find(|part| part.starts_with("agentsh session update")).unwrap();
    way.outside(&advice.replace("DIR", "/srv/app")).ok();
    way.outside("cd /srv/app; bash -c 'git add a; git status -s'").prints("A  a");
}

#[test]
fn a_checkpoint_is_of_the_whole_project() {
    let way = Setup::files(REPOSITORIES).way(Entry::Native, User::Dev);
    way.outside("cd ~/code/app/src; echo one > ../a; agentsh checkpoint create && rm ../a").ok();
    way.outside("cd ~/code/app; agentsh checkpoint rollback latest >/dev/null; cat a").prints("one");
}

#[test]
fn why_knows_the_added_folders() {
    let way = Setup::files(REPOSITORIES).way(Entry::Native, User::Dev);
    let run = |policy| {
        format!(
            "cd ~/code/app; agentsh run {policy} --add-dir ../lib -- sh -c 'echo more >> ../lib/AGENTS.md'"
        )
    };
    way.outside("touch ~/code/lib/AGENTS.md").ok();
    way.outside(&run("")).refused("deny-agent-config");
    let remedy = &way.outside("agentsh why --json").ok().json()[0]["remedy"];
    assert!(remedy["add"].as_array().is_some_and(|rules| !rules.is_empty()), "{remedy}");
    way.outside("agentsh why | sed -n 's/^    //p' > /tmp/mine.yml").ok();
    way.outside(&run("--policy /tmp/mine.yml")).prints("");
}
