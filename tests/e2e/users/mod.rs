//! Many users on one mount, and one user without root.

mod caps;
mod commands;
mod owners;
mod privacy;
mod rootless;
mod sharing;
mod shell;
mod support;
