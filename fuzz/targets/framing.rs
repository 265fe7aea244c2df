//! What the shim reads: the daemon's frames give the same messages however they are split, and any
//! bytes can be read as protobuf fields or as `shim.conf`.
#![no_main]

use agentsh_shell_shim::grpc::Call;
use agentsh_shell_shim::settings::ShimSettings;
use agentsh_shell_shim::wire::{Encoder, field, fields};

/// The messages, and whether the call is over.
fn messages(bytes: &[u8], piece: usize) -> (Vec<Vec<u8>>, bool) {
    let (mut call, mut messages) = (Call::new(-1, "/fuzz"), Vec::new());
    let is_over = bytes.chunks(piece).any(|piece| {
        call.take_in(piece);
        loop {
            match call.message() {
                Ok(Some(message)) => messages.push(message),
                outcome => return outcome.is_err(),
            }
        }
    });
    (messages, is_over)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let whole = messages(bytes, usize::MAX);
    for piece in [1, 7] {
        assert_eq!(messages(bytes, piece), whole);
    }
    for found in whole.0.iter().map(Vec::as_slice).chain([bytes]).flat_map(fields) {
        let mut written = Encoder::default();
        written.number(0, found.number).bytes(found.tag.max(1), found.bytes);
        assert_eq!(field(&written.0, 0).number, found.number);
        assert_eq!(field(&written.0, found.tag.max(1)).bytes, found.bytes);
    }
    let _ = ShimSettings::parse(bytes);
});
