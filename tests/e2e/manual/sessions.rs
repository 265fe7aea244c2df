//! Follows a page from top to bottom in a throwaway root, with only the package.
//!
//! In a `console` block, `$` is a user in `~/app` and `#` is root beside the packages. Each line of an `sh` block must
//! succeed. A block whose first line is `# FILE` is saved there. A `text` block is not run.

use super::Page;
use crate::harness::{Machine, User, quote};
use crate::packaging::{DROP_FEEDS, built, copy_into, machine_with};

/// `…` stands for any text, and a run of white space for any other.
fn is_shown(shown: &str, printed: &str) -> bool {
    let [shown, printed] = [shown, printed].map(|text| text.split_whitespace().collect::<Vec<_>>().join(" "));
    let parts: Vec<String> = shown.split('…').map(|part| regex::escape(part.trim())).collect();
    regex::Regex::new(&format!("^{}$", parts.join(".*"))).unwrap().is_match(&printed)
}

/// Each command with who types it, and the output that is shown for it.
fn commands(block: &str) -> Vec<(User, &str, String)> {
    let mut commands: Vec<(User, &str, String)> = Vec::new();
    for line in block.lines() {
        match line.split_at_checked(2) {
            Some(("$ ", command)) => commands.push((User::Dev, command, String::new())),
            Some(("# ", command)) => commands.push((User::Root, command, String::new())),
            _ => commands.last_mut().unwrap().2 += &format!("{line}\n"),
        }
    }
    commands
}

/// Returns how many commands it has run.
fn follow(page: &Page, machine: &Machine) -> usize {
    machine.root("rm -f /workspace/{.env,notes}; install -d -o dev -g dev /home/dev/app").ok();
    let run = |user: User, script: &str| {
        let folder = if user == User::Root { "/opt/dist" } else { "~/app" };
        machine.sh(user, &format!("cd {folder}; export PYTHONPATH=/run/sdks/python; exec 2>&1; {script}"))
    };
    let (mut count, mut wrong) = (0, Vec::new());
    for (language, block) in page.blocks() {
        match (language, block.lines().next().and_then(|line| line.strip_prefix("# "))) {
            ("console", _) => {
                for (user, command, shown) in commands(block) {
                    let ran = run(user, command);
                    println!("$ {command}\n{}", ran.stdout);
                    if !is_shown(&shown, &ran.stdout)
                        || (shown.trim() == "…" || shown.is_empty()) && ran.code != 0
                    {
                        wrong.push(format!("$ {command}\n{}(status {})", ran.stdout, ran.code));
                    }
                    count += 1;
                }
            }
            ("sh", _) => count += block.lines().inspect(|line| _ = run(User::Dev, line).ok()).count(),
            ("yaml" | "python", Some(file)) if page.path.starts_with("docs/guides") => {
                let user = if file.starts_with('/') || language == "python" { User::Root } else { User::Dev };
                run(user, &format!("mkdir -p $(dirname {file}); printf %s {} > {file}", quote(block))).ok();
            }
            _ => {}
        }
    }
    assert!(wrong.is_empty(), "{:?} shows other output for:\n{}", page.path, wrong.join("\n"));
    count
}

fn installed() -> Machine {
    let machine = machine_with("deb");
    machine.root(&format!("dpkg --install /opt/dist/agentsh_*.deb && {DROP_FEEDS}")).ok();
    machine
}

fn guide(name: &str, machine: &Machine) {
    assert!(follow(&Page::read(format!("docs/guides/{name}.md")), machine) > 3);
}

#[test]
fn the_readme_and_the_reference() {
    let machine = installed();
    let pages = Page::all_in("docs/reference").into_iter().chain([Page::read("README.md")]);
    assert!(pages.map(|page| follow(&page, &machine)).sum::<usize>() > 10);
}

#[test]
fn no_guide_is_left_out() {
    for page in Page::all_in("docs/guides") {
        let name = page.path.file_stem().unwrap().display();
        assert!(include_str!("sessions.rs").contains(&format!("guide(\"{name}\"")), "{name}");
    }
}

#[test]
fn run_an_agent_on_your_laptop() {
    guide("laptop", &installed());
}

#[test]
fn write_and_test_a_policy() {
    guide("policy", &installed());
}

#[test]
fn get_things_back() {
    guide("recovery", &installed());
}

#[test]
fn it_was_refused() {
    guide("refused", &installed());
}

#[test]
fn run_a_fleet() {
    guide("fleet", &installed());
}

#[test]
fn bake_an_image() {
    guide("image", &machine_with("deb"));
}

#[test]
fn provision_with_the_sdks() {
    let machine = machine_with("tarball");
    copy_into(&machine, &built().with_file_name("sdks"), "/run/sdks");
    guide("sdks", &machine);
}
