//! Shares open objects without keeping them open.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::Digest;

pub(crate) struct WeakMap<T>(Mutex<HashMap<Digest, Weak<T>>>);

impl<T> WeakMap<T> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn get(&self, key: &Digest) -> Option<Arc<T>> {
        self.0.lock().get(key)?.upgrade()
    }

    /// Returns the live value for `key`, which is `value` unless there already is one.
    pub fn share(&self, key: Digest, value: T) -> Arc<T> {
        let mut map = self.0.lock();
        if let Some(live) = map.get(&key).and_then(Weak::upgrade) {
            return live;
        }
        if map.len() == map.capacity() {
            map.retain(|_, weak| weak.strong_count() > 0);
            // Leaving as much room again keeps the cost of these sweeps constant per insertion.
            let live = map.len();
            map.reserve(live);
        }
        let value = Arc::new(value);
        map.insert(key, Arc::downgrade(&value));
        value
    }
}
