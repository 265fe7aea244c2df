//! Bounds what all the patterns of one policy compile into.
//!
//! Each pattern has limits of its own, but a small file can hold thousands that are just within them.
//! The count is kept for the thread, because serde gives a [`FromStr`](std::str::FromStr) no state.

use std::cell::Cell;

use crate::{LoadError, ValueError};

const MAX_GLOB_BYTES: usize = 8 << 20;
const MAX_EXPRESSION_BYTES: usize = 64 << 20;

/// What a name costs beyond its text, since each becomes a node of some tree.
pub const NAME_BYTES: usize = 32;

#[derive(Clone, Copy, Default)]
struct Spent {
    globs: usize,
    expressions: usize,
}

thread_local! {
    /// `None` while no policy is being loaded.
    static SPENT: Cell<Option<Spent>> = const { Cell::new(None) };
}

/// Loads the policy `file`. It fails if it overspends, even if `load` passes over that error.
pub fn within<T>(file: &str, load: impl FnOnce() -> Result<T, LoadError>) -> Result<T, LoadError> {
    let outer = SPENT.replace(Some(Spent::default()));
    let (loaded, verdict) = (load(), check());
    SPENT.set(outer);
    loaded.and_then(|loaded| verdict.map(|()| loaded).map_err(|cause| LoadError::new(file, None, cause)))
}

pub fn spend_on_globs(bytes: usize) -> Result<(), ValueError> {
    SPENT.set(SPENT.get().map(|spent| Spent { globs: spent.globs.saturating_add(bytes), ..spent }));
    check()
}

pub fn spend_on_expressions(bytes: usize) -> Result<(), ValueError> {
    SPENT.set(SPENT.get().map(|it| Spent { expressions: it.expressions.saturating_add(bytes), ..it }));
    check()
}

pub fn check() -> Result<(), ValueError> {
    let Spent { globs, expressions } = SPENT.get().unwrap_or_default();
    if globs > MAX_GLOB_BYTES {
        return Err(ValueError::over(
            "the policy's patterns, written out, come to more than",
            MAX_GLOB_BYTES >> 20,
            "MiB",
        ));
    }
    if expressions > MAX_EXPRESSION_BYTES {
        let most = MAX_EXPRESSION_BYTES >> 20;
        return Err(ValueError::over("the policy's regular expressions compile to more than", most, "MiB"));
    }
    Ok(())
}
