//! Which command an undo picks, and what it does about newer work.

use agentsh_quarantine::{Error, Undo, Unrecoverable};

use crate::site::{DEV, Site, VARIETY, as_both, isolated, picture};

fn forced(site: &Site) {
    site.undo_with(Undo { force: true, ..Undo::default() }).unwrap();
}

#[test]
fn everything_comes_back_as_it_was() {
    as_both(|site| {
        site.sh(VARIETY);
        let before = site.picture();
        site.run("rm", |command| command.empty(""));
        let preview = site.undo_with(Undo { dry_run: true, ..Undo::default() }).unwrap();
        assert_eq!((preview.restored.len(), site.picture().len()), (before.len(), 0));
        site.undo().unwrap();
        assert_eq!(site.picture(), before);
        assert!(site.entries().is_empty());
        assert!(matches!(site.undo(), Err(Error::NotFound(_))));
    });
}

#[test]
fn root_gives_back_owners_and_a_user_gets_past_their_read_only_folder() {
    isolated(|site| {
        site.sh(&format!("mkdir d; echo x > d/f; echo y > d/g; chown -R {DEV}:7 d; chmod 555 d"));
        let before = picture(&site.workspace, false);
        site.run("rm", |command| {
            command.write("d/g", "cut");
            command.rm_rf("d");
        });
        site.undo_wholly();
        assert_eq!(picture(&site.workspace, false), before);
    });
    isolated(|site| {
        site.as_dev(|| {
            site.sh("mkdir -p d/e; echo x > d/e/f");
            site.run("rm", |command| command.rm_rf("d/e/f"));
            site.sh("chmod 500 d/e; chmod 0 d");
            site.undo().unwrap();
            assert_eq!(site.sh("stat -c %a d; chmod 700 d; stat -c %a d/e; cat d/e/f"), "0\n500\nx");
        });
    });
}

#[test]
fn each_undo_goes_one_command_further_back() {
    as_both(|site| {
        site.sh("echo v0 > f; echo v0 > g; ln f twin");
        let mut pictures = Vec::new();
        for text in ["one", "two", "three"] {
            pictures.push(site.picture());
            site.run(text, |command| {
                command.write("f", text);
                command.save("g", text);
            });
        }
        for text in ["three", "two", "one"] {
            let undone = site.undo().unwrap();
            assert_eq!((&*undone.command, undone.displaced.unwrap().0), (text, 2));
            assert_eq!(site.picture(), pictures.pop().unwrap());
        }
        assert!(site.undo().is_err());
    });
}

#[test]
fn newer_work_stops_it_before_any_change_and_is_kept_when_forced() {
    isolated(|site| {
        site.sh("mkdir d ../outside; echo old | tee a b c d/f");
        let command = site.command("c");
        command.write("a", "own");
        ["b", "c", "d/f"].iter().for_each(|path| command.rm_rf(path));
        command.batch.finish();
        site.sh("echo newer >> a; echo newer > b; rmdir d; ln -s ../outside d");
        // Its last process ends only now.
        command.batch.finish();
        let newer = site.picture();
        let Err(Error::Conflict(paths)) = site.undo() else { panic!("newer work was overwritten") };
        assert_eq!(paths.iter().map(|path| path[path.len() - 1]).collect::<Vec<_>>(), b"abd");
        assert_eq!(site.picture(), newer);
        let displaced = site.undo_with(Undo { force: true, ..Undo::default() }).unwrap().displaced.unwrap();
        assert_eq!(site.sh("cat a b c d/f; ls ../outside"), "old\nold\nold\nold");
        site.undo_with(Undo { command: Some(displaced.1), force: true, ..Undo::default() }).unwrap();
        assert_eq!(site.sh("cat a b; readlink d"), "ownnewer\nnewer\n../outside");
    });
}

#[test]
fn what_the_command_put_in_place_of_its_losses_gives_way() {
    isolated(|site| {
        site.sh("mkdir d; echo old | tee f d/inner");
        let before = site.picture();
        let swap = |command: &crate::site::Command| {
            command.empty("");
            command.write("d", "now a file");
            command.mkdir("f");
            command.write("f/inner", "now a folder");
        };
        site.run("swap", swap);
        site.undo().unwrap();
        assert_eq!(site.picture(), before);
        site.run("swap", swap);
        site.sh("touch -d '1 minute' f/newer");
        assert!(matches!(site.undo(), Err(Error::Conflict(_))));
        forced(site);
        assert_eq!(site.picture(), before);
    });
}

#[test]
fn tools_bookkeeping_does_not_hide_the_last_loss() {
    isolated(|site| {
        site.sh(VARIETY);
        site.sh("mkdir __pycache__ target; echo x | tee __pycache__/m.pyc target/CACHEDIR.TAG target/app");
        site.run("rm", |command| {
            command.rm_rf("src");
            command.save(".git/index", "first");
        });
        site.run("git", |command| command.save(".git/index", "second!"));
        site.run("python", |command| command.save("__pycache__/m.pyc", "new"));
        site.run("cargo", |command| command.rm_rf("target/app"));
        assert_eq!(site.undo().unwrap().command, "rm");
        assert_eq!(site.sh("cat src/main.rs .git/index"), "main\nsecond!");
        assert!(site.undo().is_err());
        site.undo_with(Undo { command: Some("git".into()), ..Undo::default() }).unwrap();
        assert_eq!(site.sh("cat .git/index"), "first");
        for folder in [".git", "target"] {
            site.run(folder, |command| command.rm_rf(folder));
            assert_eq!(site.undo().unwrap().command, folder);
        }
    });
}

#[test]
fn it_finds_the_workspace_from_a_subfolder_and_no_other() {
    isolated(|site| {
        site.sh("mkdir sub ../ws2; echo x | tee f ../ws2/f");
        site.run("here", |command| command.rm_rf("f"));
        let neighbour = Site { workspace: site.root.join("ws2"), ..Site::at(&site.root) };
        neighbour.run("beside", |command| command.rm_rf("f"));
        let undo = || site.trash.undo(Undo { workspace: site.workspace.join("sub"), ..Undo::default() });
        assert_eq!(undo().unwrap().command, "here");
        assert!(undo().is_err());
        assert_eq!(neighbour.undo().unwrap().command, "beside");
    });
}

#[test]
fn a_command_that_is_still_running_can_be_undone_again_and_again() {
    isolated(|site| {
        site.sh(VARIETY);
        let (before, shell) = (picture(&site.workspace, false), site.command("shell"));
        for _ in 0..2 {
            shell.rm_rf("src");
            site.undo().unwrap();
            assert_eq!(picture(&site.workspace, false), before);
            assert!(site.undo().is_err());
        }
    });
}

#[test]
fn what_a_step_put_in_a_hidden_folder_under_another_name_does_not_go_back_with_it() {
    isolated(|site| {
        site.sh("mkdir -p .git/hooks plain");
        site.run("c", |command| {
            command.rename(".git", "g");
            command.write("g/hooks/pre-commit", "run me");
            command.rename("plain", "other");
            command.write("other/new", "wanted");
        });
        site.undo().unwrap();
        assert_eq!(site.sh("find . -mindepth 1 | sort"), "./.git\n./.git/hooks\n./plain\n./plain/new");
        assert_eq!(site.entry(".git/hooks/pre-commit").size, 6);
    });
}

#[test]
fn a_deleted_file_that_was_written_through_another_name_is_named() {
    isolated(|site| {
        site.sh("echo old > a; ln a twin");
        site.run("rm", |command| command.rm_rf("a"));
        site.sh("echo outside >> twin");
        assert_eq!(
            site.undo().unwrap().missed.iter().map(|it| it.why).collect::<Vec<_>>(),
            [Unrecoverable::ChangedSince]
        );
    });
}

#[test]
fn random_commands_are_undone_one_by_one() {
    for seed in 0..25 {
        isolated(|site| {
            let mut random = fastrand::Rng::with_seed(seed);
            let names = ["a", "b", "d/a", "d/b", "d/e/a", "d/e/b"];
            site.sh("mkdir -p d/e; echo start | tee a b d/a d/b d/e/a d/e/b; ln -f a d/b");
            let mut pictures = Vec::new();
            for id in 0..4 {
                let (before, command) = (picture(&site.workspace, false), site.command(&id.to_string()));
                for step in 0..5 {
                    let name = names[random.usize(..names.len())];
                    let (path, text) = (site.workspace.join(name), format!("{id} {step}"));
                    match random.u8(..8) {
                        _ if !path.exists() => {}
                        0..3 => command.save(name, &text),
                        3..6 if !["a", "d/b"].contains(&name) => command.write(name, &text),
                        6 if name.contains('/') => command.rm_rf(path.parent().unwrap()),
                        _ => command.rm_rf(name),
                    }
                }
                pictures.extend((command.batch.finish().kept > 0).then_some(before));
            }
            // A name that is in the trash still counts as a link.
            let plain = |picture: crate::site::Picture| {
                picture
                    .into_iter()
                    .map(|(path, text)| (path, text.replace(") 2 ", ") 1 ")))
                    .collect::<Vec<_>>()
            };
            while let Some(before) = pictures.pop() {
                site.undo_wholly();
                assert_eq!(plain(picture(&site.workspace, false)), plain(before), "seed {seed}");
            }
            assert_eq!(site.sh("stat -c %i a"), site.sh("stat -c %i d/b"));
        });
    }
}
