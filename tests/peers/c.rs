//! Builds and runs small programs against `keel.h` and the built library.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use keel_driver::build_dir;

/// The first example in this language on a page of the manual.
pub fn example<'a>(page: &'a str, language: &str) -> &'a str {
    let (_, rest) = page.split_once(&format!("```{language}\n")).unwrap();
    rest.split_once("```").unwrap().0
}

/// Libraries are also looked for in the command's own folder, if it has been given one.
pub fn output_of(command: &mut Command) -> String {
    let path = std::env::join_paths([&*build_dir()].into_iter().chain(command.get_current_dir())).unwrap();
    let output = command.env("LD_LIBRARY_PATH", path).output().expect("it is not installed");
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn compile(source: &str, folder: &Path, name: &str, options: &[&str]) -> PathBuf {
    let (file, product) = (folder.join("source.c"), folder.join(name));
    fs::write(&file, source).unwrap();
    // A sanitized plugin needs its program to bring the sanitizer's runtime.
    let runtime = std::env::var("KEEL_SANITIZER_LINK").unwrap_or_default();
    output_of(
        Command::new("cc")
            .args(["-std=c99", "-Wall", "-Wextra", "-Wstrict-prototypes", "-Werror"])
            .arg(concat!("-I", env!("CARGO_MANIFEST_DIR"), "/nccl-headers"))
            .arg(&file)
            .arg(format!("-L{}", build_dir().display()))
            .args(options)
            .args(runtime.split_whitespace().filter(|_| !options.contains(&"-shared")))
            .arg("-o")
            .arg(&product),
    );
    product
}

pub fn output_of_example(page: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let program = compile(example(page, "c"), folder.path(), "example", &["-pedantic", "-lnccl-net-keel"]);
    output_of(&mut Command::new(program))
}
