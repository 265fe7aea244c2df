//! `typosquats [LOCK_FILE...]`: how many generated imitations of the guarded names are caught, and how many
//! names in real lock files are taken for one.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;

use agentsh_packages::locks;
use agentsh_packages::typosquats::{guarded, imitated};
use agentsh_policy::packages::Ecosystem;

/// Every variant of each kind, whether or not the detector is meant to catch it.
fn variants(name: &str) -> Vec<(&'static str, String)> {
    let with = |start: usize, length: usize, text: &str| {
        format!("{}{text}{}", &name[..start], &name[start + length..])
    };
    let mut found = Vec::new();
    // Nobody else can publish in a scope, so there the slip has to be in the scope.
    let end = name.find('/').unwrap_or(name.len());
    for (at, letter) in name[..end].char_indices().filter(|(_, letter)| letter.is_ascii_lowercase()) {
        let other =
            char::from(b'a' + (letter as u8 - b'a' + 1 + (at * 7 + name.len()) as u8 % 25) % 26).to_string();
        found.push(("letter left out", with(at, 1, "")));
        found.push(("letter doubled", with(at, 0, &letter.to_string())));
        found.push(("letter added", with(at + 1, 0, &other)));
        found.push(("letter replaced", with(at, 1, &other)));
        if let Some(next) = name[at + 1..end].chars().next().filter(char::is_ascii_lowercase) {
            found.push(("letters swapped", with(at, 2, &format!("{next}{letter}"))));
        }
    }
    for (at, separator) in name[..end].match_indices(['-', '_', '.']) {
        found.extend(["", "-", "_", "."].map(|other| ("separator", with(at, separator.len(), other))));
    }
    for (one, other) in [("or", "our"), ("ize", "ise"), ("gray", "grey"), ("l", "1"), ("o", "0"), ("m", "rn")]
    {
        found.extend(
            name[..end]
                .match_indices(one)
                .map(|(at, _)| ("spelling or look-alike", with(at, one.len(), other))),
        );
    }
    match name.strip_prefix('@') {
        Some(scoped) => found.extend(["-", ""].map(|joint| ("scope dropped", scoped.replace('/', joint)))),
        None => found
            .extend(name.split_once('-').map(|(first, rest)| ("words reordered", format!("{rest}-{first}")))),
    }
    found
}

fn percent(part: usize, whole: usize) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut caught = BTreeMap::<&str, [(usize, usize); 2]>::new();
    for ecosystem in Ecosystem::ALL {
        let real: HashSet<String> = guarded(ecosystem).map(|name| ecosystem.normalize(name)).collect();
        for (rank, name) in guarded(ecosystem).enumerate() {
            for (kind, variant) in
                variants(name).into_iter().filter(|(_, it)| !real.contains(&ecosystem.normalize(it)))
            {
                let is_caught = usize::from(imitated(ecosystem, &variant).is_some());
                for kind in [kind, "~all"] {
                    for (hits, all) in &mut caught.entry(kind).or_default()[usize::from(rank >= 200)..] {
                        (*hits, *all) = (*hits + is_caught, *all + 1);
                    }
                }
            }
        }
    }
    println!("{:<24} {:>9} {:>8} {:>8}", "variant", "generated", "caught", "top 200");
    for (kind, [best, (hits, all)]) in caught {
        println!(
            "{:<24} {all:>9} {:>7.1}% {:>7.1}%",
            kind.trim_start_matches('~'),
            percent(hits, all),
            percent(best.0, best.1)
        );
    }
    let mut everything = BTreeSet::new();
    let tell = |label: &str, names: &BTreeSet<(Ecosystem, String)>| {
        let alarm = |(ecosystem, name): &(Ecosystem, String)| {
            Some(format!("{name} ({})", imitated(*ecosystem, name)?))
        };
        let alarms: Vec<String> = names.iter().filter_map(alarm).collect();
        let share = percent(alarms.len(), names.len());
        println!(
            "{label}: {} names, {} false alarms, {share:.2}% {}",
            names.len(),
            alarms.len(),
            alarms.join(", ")
        );
    };
    for file in std::env::args().skip(1) {
        let names = locks::read(Path::new(&file))?.into_iter().map(|it| (it.ecosystem, it.name)).collect();
        tell(&file, &names);
        everything.extend(names);
    }
    tell("all files", &everything);
    Ok(())
}
