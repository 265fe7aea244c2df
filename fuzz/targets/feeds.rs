//! A feed covers each name that it holds, and comes back the same from its cache's format.
#![no_main]

use std::io::BufReader;

use agentsh_egress::feeds::{FeedFormat, FeedList};

fn sorted(list: &FeedList) -> Vec<&[u8]> {
    let mut names: Vec<&[u8]> = list.names.iter().collect();
    names.sort_unstable();
    names
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for format in [FeedFormat::Hostfile, FeedFormat::DomainList] {
        let list = FeedList::read(BufReader::with_capacity(7, bytes), format).expect("junk is skipped");
        let names = sorted(&list);
        assert_eq!(names.len(), list.names.len());
        for name in &names {
            let name = str::from_utf8(name).expect("a name is ASCII");
            assert!(name.contains('.') && list.names.covers(name) && list.names.covers(&format!("a.{name}")));
        }
        let cached =
            FeedList::read(names.join(&b'\n').as_slice(), FeedFormat::DomainList).expect("names load");
        assert_eq!((sorted(&cached), cached.skipped), (names, 0));
    }
});
