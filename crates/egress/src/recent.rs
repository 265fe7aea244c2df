//! A map that forgets what was written longest ago, so that no client can grow it without limit.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::Hash;

/// Holds at least the last `GENERATION` keys written, and at most twice as many.
pub struct Recent<K, V> {
    young: HashMap<K, V>,
    old: HashMap<K, V>,
}

const GENERATION: usize = 8192;

impl<K, V> Default for Recent<K, V> {
    fn default() -> Self {
        Self { young: HashMap::new(), old: HashMap::new() }
    }
}

impl<K: Hash + Eq, V> Recent<K, V> {
    pub fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        self.young.get(key).or_else(|| self.old.get(key))
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        self.young.remove(key).or_else(|| self.old.remove(key))
    }

    pub fn insert(&mut self, key: K, value: V) {
        self.remove(&key);
        if self.young.len() >= GENERATION {
            self.old = std::mem::take(&mut self.young);
        }
        self.young.insert(key, value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_the_latest_keys_and_drops_the_oldest() {
        let mut map = Recent::default();
        (0..3 * GENERATION).for_each(|key| map.insert(key, ()));
        assert!(map.get(&0).is_none() && map.get(&(2 * GENERATION)).is_some());
    }
}
