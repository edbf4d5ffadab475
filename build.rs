use std::env;
use std::error::Error;
use std::path::PathBuf;

fn main() -> Result<(), Box<dyn Error>> {
    // NCCL unloads its plugin while our threads may still run, and tables before v11 give no warning of it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // For src/sys/alias.rs. Only the old kind of run path comes before LD_LIBRARY_PATH, where another plugin may be.
    println!("cargo::rustc-cdylib-link-arg=-Wl,--disable-new-dtags,-rpath,$ORIGIN/keel-aliases");
    println!("cargo::rerun-if-changed=nccl-headers");

    bindgen::builder()
        .header("nccl-headers/nccl_net.h")
        .allowlist_file(".*nccl_net.h")
        .prepend_enum_name(false)
        .layout_tests(false)
        .generate()?
        .write_to_file(PathBuf::from(env::var("OUT_DIR")?).join("nccl_net.rs"))?;
    Ok(())
}
