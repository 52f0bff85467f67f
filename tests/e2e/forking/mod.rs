//! Mounting, baking, forking and running jobs.

mod bad_bakes;
mod baking;
mod benchmark;
mod control;
mod directories;
mod eval;
mod exec;
mod first_run;
mod inheritance;
mod mounting;
mod reading;
mod spares;
mod support;
mod waiting;
