//! Compiles the guest agent into a static executable for `initramfs.rs` to embed. Cargo cannot
//! link one binary of a workspace statically and the rest dynamically, so this calls rustc.

use std::env;
use std::error::Error;
use std::process::Command;

const AGENT: &str = "../agent/src";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={AGENT}");
    let out = env::var("OUT_DIR")?;
    let library = format!("{out}/libcoppice_agent.rlib");
    compile("lib.rs", &["--crate-type=rlib", "--crate-name=coppice_agent", "-o", &library])?;
    let dependency = format!("--extern=coppice_agent={library}");
    compile("init/main.rs", &[&dependency, "-Cstrip=symbols", "-o", &format!("{out}/agent")])
}

fn compile(source: &str, arguments: &[&str]) -> Result<(), Box<dyn Error>> {
    let status = Command::new(env::var("RUSTC")?)
        .args(["--edition=2024", "-Copt-level=2", "-Cpanic=abort", "-Ctarget-feature=+crt-static"])
        .arg(format!("--target={}", env::var("TARGET")?))
        .arg(format!("{AGENT}/{source}"))
        .args(arguments)
        .status()?;
    if !status.success() {
        return Err("cannot build the guest agent: it needs the static C library (libc.a)".into());
    }
    Ok(())
}
