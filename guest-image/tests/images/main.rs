//! The crate's behaviour, checked with the real tools. Debian downloads go to the default cache.

mod cache;
mod container;
mod debian;
mod kernel;
mod layer;
mod root;
mod support;
