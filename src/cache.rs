//! A map whose values are each made once, without holding up the readers of other keys.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, PoisonError, RwLock};

use once_cell::sync::OnceCell;

use crate::error::Result;

pub struct Cache<K, V> {
    cells: RwLock<HashMap<K, Arc<OnceCell<V>>>>,
    capacity: usize,
}

impl<K: Hash + Eq, V: Clone> Cache<K, V> {
    /// When it is full, it starts afresh.
    pub fn new(capacity: usize) -> Self {
        Self { cells: RwLock::default(), capacity }
    }

    pub fn get<Q>(&self, key: &Q, make: impl FnOnce() -> Result<V>) -> Result<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        let known = self.cells.read().unwrap_or_else(PoisonError::into_inner).get(key).cloned();
        let cell = known.unwrap_or_else(|| {
            let mut cells = self.cells.write().unwrap_or_else(PoisonError::into_inner);
            if cells.len() >= self.capacity {
                cells.clear();
            }
            cells.entry(key.to_owned()).or_default().clone()
        });
        cell.get_or_try_init(make).cloned()
    }
}
