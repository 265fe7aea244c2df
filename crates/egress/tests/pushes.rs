//! The reader of pushes, on packs that real git has made.
#![allow(clippy::unwrap_used)]

use std::io::{BufReader, Read};
use std::path::Path;
use std::process::Command;

use agentsh_egress::git::{Malformed, read};
use agentsh_policy::git::RefOp::{self, Create, Delete, Force, Update};

fn sh(folder: &Path, script: &str) -> Vec<u8> {
    let script =
        format!("git() {{ command git -c user.name=T -c user.email=t@example.test \"$@\"; }}; {script}");
    let ran = Command::new("bash").args(["-ec", &script]).current_dir(folder).output().unwrap();
    assert!(ran.status.success(), "{ran:?}");
    ran.stdout
}

/// Twenty commits that are much alike, and `side`, which leaves them after the first.
fn repository(hash: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let script = format!(
        "git init -qb main --object-format={hash}
        for n in $(seq 20); do echo $n > file; git add file; git commit -qm \"$(seq 200) $n\"; done
        git branch side $(git commit-tree -p main~19 -m \"parent $(git rev-parse main)\" main^{{tree}})"
    );
    sh(folder.path(), &script);
    folder
}

fn line(text: &str) -> String {
    format!("{:04x}{text}", text.len() + 4)
}

fn id(folder: &Path, name: &str) -> String {
    String::from_utf8(sh(folder, &format!("git rev-parse {name}"))).unwrap().trim().to_owned()
}

fn push(folder: &Path, (old, new): (&str, &str), options: &str) -> Vec<u8> {
    let command = line(&format!("{} {} refs/heads/x\0report-status", id(folder, old), id(folder, new)));
    let pack =
        sh(folder, &format!("printf '{new}\\n^{old}\\n' | git pack-objects -q --revs --stdout {options}"));
    [command.as_bytes(), b"0000", &pack].concat()
}

fn operations(bytes: &[u8]) -> Result<Vec<RefOp>, Malformed> {
    Ok(read(BufReader::with_capacity(7, bytes))?.list.iter().map(|it| it.operation).collect())
}

#[test]
fn an_update_is_a_fast_forward_only_if_its_commits_lead_back() {
    for hash in ["sha1", "sha256"] {
        let folder = repository(hash);
        let folder = folder.path();
        for options in ["", "--thin --delta-base-offset", "--window=0"] {
            for (old, new, expected) in [
                ("main~19", "main", Update),
                ("main", "main", Update),
                ("main", "main~1", Force),
                ("main", "side", Force),
                ("side", "main", Force),
            ] {
                assert_eq!(
                    operations(&push(folder, (old, new), options)).unwrap(),
                    [expected],
                    "{old} {new}"
                );
            }
        }
        let forward = push(folder, ("main~19", "main"), "");
        let shallow = line(&format!("shallow {}\n", id(folder, "main~3")));
        assert_eq!(operations(&[shallow.as_bytes(), &forward].concat()).unwrap(), [Force]);
    }
}

#[test]
fn commands_are_found_in_certificates_and_before_options() {
    let (zero, one) = ("0".repeat(40), "1".repeat(40));
    let (create, delete) = (format!("{zero} {one} refs/heads/a\n"), format!("{one} {zero} refs/heads/b\n"));
    let signed = |after: &str| {
        let begin = "-----BEGIN PGP SIGNATURE-----\n";
        let lines =
            ["push-cert\0 push-options", "certificate version 0.1\n", "\n", &create, &delete, begin, after];
        let lines = lines.map(line).concat() + &line("push-cert-end\n");
        format!("{lines}0000{}0000PACK\0\0\0\x02\0\0\0\0", line("ci.skip"))
    };
    assert_eq!(operations(signed("c2lnbg==\n").as_bytes()).unwrap(), [Create, Delete]);
    assert!(matches!(operations(signed(&delete).as_bytes()), Err(Malformed::Certificate)));
    assert_eq!(operations(b"0000").unwrap(), []);
    for name in ["HEAD", "refs/heads/a/../main", "refs/heads//main", "refs/heads/a b", "refs/heads/a\nb"] {
        let body = line(&format!("{one} {zero} {name}")) + "0000";
        assert!(matches!(operations(body.as_bytes()), Err(Malformed::RefName)), "{name}");
    }
}

#[test]
fn damage_never_makes_a_fast_forward_and_an_endless_pack_is_not_read_to_its_end() {
    let folder = repository("sha1");
    let forced = push(folder.path(), ("side", "main"), "--delta-base-offset");
    let mut random = fastrand::Rng::with_seed(20);
    for _ in 0..500 {
        let mut damaged = forced.clone();
        damaged[random.usize(..forced.len())] = random.u8(..);
        assert!(!operations(&damaged).is_ok_and(|found| found == [Update]));
    }
    let at = forced.windows(4).position(|it| it == b"PACK").unwrap();
    assert!(operations(&forced[..at + 40]).is_err());
    // A blob of 200 MiB, in stored blocks.
    let head = [&forced[..at + 12], b"\xb0\x80\x80\xa0\x06\x78\x01"].concat();
    let blocks = [b"\0\xff\xff\0\0".as_slice(), &[0; 0xffff]].concat().repeat(640);
    let mut rest = blocks.as_slice();
    assert_eq!(read(head.as_slice().chain(&mut rest)).unwrap().list[0].operation, Force);
    assert!(!rest.is_empty());
}
