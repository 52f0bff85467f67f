//! Branching, restoring, and the layers that they leave in the store.

pub mod dump;
pub mod support;

mod damage;
mod interruptions;
mod layers;
mod modes;
mod pages;
mod restore;
mod streams;
mod tags;
