//! For build scripts: builds a package of this workspace as a static program, to be embedded.
//!
//! Stable cargo cannot depend on a binary built with other flags, so this runs a second cargo.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const TARGET: &str = "x86_64-unknown-linux-gnu";

/// Leaves the program in `OUT_DIR`, named as its package. `crates` are the directories of its sources.
pub fn build(package: &str, crates: &[&str]) {
    for dir in crates {
        println!("cargo::rerun-if-changed={dir}/src");
        println!("cargo::rerun-if-changed={dir}/Cargo.toml");
    }
    // OUT_DIR is PROFILE/build/PACKAGE/out. Building beside the profile's other output lets `check`,
    // `clippy` and `build` share the work.
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let target_dir = out.ancestors().nth(3).unwrap_or(&out).join("embedded");
    let status = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
        .args(["build", "--profile", "embedded", "--target", TARGET, "--package", package])
        .arg("--target-dir")
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env("CARGO_INCREMENTAL", "0")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo can be started");
    assert!(status.success(), "{package} did not build; it needs a static C library (libc6-dev)");
    std::fs::copy(target_dir.join(TARGET).join("embedded").join(package), out.join(package))
        .expect("the program was just built");
}
