//! What the proxy reads of a git push: the same commands however the bytes are split, each with a valid
//! name, and no fast-forward without a pack.
#![no_main]

use std::io::BufReader;

use agentsh_egress::git::read;
use agentsh_policy::git::{RefOp, is_ref_name};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let whole = read(bytes).ok();
    assert_eq!(read(BufReader::with_capacity(3, bytes)).ok(), whole);
    for command in whole.iter().flat_map(|commands| &commands.list) {
        assert!(is_ref_name(&command.name));
        assert!(command.operation != RefOp::Update || bytes.windows(4).any(|it| it == b"PACK"));
    }
});
