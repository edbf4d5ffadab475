//! Keeps the manual true to itself and to the source.

use std::fs;
use std::path::{Path, PathBuf};

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries
        .flat_map(|path| if path.is_dir() { files(&path, extension) } else { vec![path] })
        .filter(|path| path.extension().is_some_and(|own| own == extension))
        .collect()
}

/// A page without its blocks of code.
fn prose(page: &Path) -> String {
    read(page).split("```").step_by(2).collect()
}

fn relative_links(page: &Path) -> Vec<String> {
    let text: String = prose(page).split('`').step_by(2).collect();
    let targets = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
    targets.filter(|target| !target.contains("://")).map(String::from).collect()
}

/// As GitHub makes them from the headings.
fn anchors(page: &Path) -> Vec<String> {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.chars().filter(|&letter| letter.is_alphanumeric() || "-_".contains(letter)).collect()
    };
    prose(page).lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let (mut checked, mut broken) = (0, Vec::new());
    for page in files(&in_repository("docs"), "md").into_iter().chain([in_repository("README.md")]) {
        for link in relative_links(&page) {
            let (file, anchor) = link.split_once('#').unwrap_or((&link, ""));
            let target = if file.is_empty() { page.clone() } else { page.parent().unwrap().join(file) };
            checked += 1;
            if !target.exists() || !anchor.is_empty() && !anchors(&target).iter().any(|own| own == anchor) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(checked > 0);
    assert!(broken.is_empty(), "broken links: {broken:#?}");
}

#[test]
fn the_readme_lists_every_page() {
    let links = relative_links(&in_repository("README.md"));
    let mut pages = files(&in_repository("docs"), "md");
    pages.retain(|page| !links.iter().any(|link| in_repository(link) == *page));
    assert!(pages.is_empty(), "not in the README: {pages:#?}");
}

/// The library's code without its unit tests and comments, and with each continued string on one line.
fn source() -> String {
    let mut source = String::new();
    let is_test = |file: &PathBuf| file.ends_with("tests.rs") || file.with_file_name("").ends_with("tests");
    for file in files(&in_repository("src"), "rs").iter().filter(|file| !is_test(file)) {
        let text = read(file);
        let lines = text.lines().map(str::trim_start).take_while(|line| !line.ends_with("mod tests {"));
        for line in lines.filter(|line| !line.starts_with("//")) {
            source += &line.strip_suffix('\\').map_or_else(|| format!("{line}\n"), String::from);
        }
    }
    source
}

/// Whether one line of the source has the parts of a quotation, in their order.
fn has(source: &str, quotation: &str) -> bool {
    source.lines().any(|line| {
        quotation.split("...").try_fold(line, |rest, part| Some(rest.split_once(part)?.1)).is_some()
    })
}

#[test]
fn every_message_that_troubleshooting_quotes_is_in_the_source() {
    let (source, page) = (source(), prose(&in_repository("docs/troubleshooting.md")));
    let tables = page.split("\n\n").filter(|block| block.starts_with("| Message |"));
    let first_cells = tables.flat_map(str::lines).filter_map(|row| row.split('|').nth(1));
    let mut quotations: Vec<_> = first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
    assert!(!quotations.is_empty());
    quotations.retain(|quotation| !has(&source, quotation));
    assert!(quotations.is_empty(), "no longer in src/: {quotations:#?}");
}
