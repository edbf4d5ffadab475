//! Strings that NCCL may keep for ever. Each distinct one is leaked once, however often the plugin restarts.

use std::ffi::{CStr, CString};
use std::sync::OnceLock;

/// A list that only grows, so that nothing is locked while it is searched.
struct Node {
    text: CString,
    next: OnceLock<Box<Node>>,
}

static FIRST: OnceLock<Box<Node>> = OnceLock::new();

pub(super) fn intern(text: &str) -> &'static CStr {
    let text = CString::new(text).unwrap_or_default();
    let mut link = &FIRST;
    loop {
        match link.get() {
            Some(node) if node.text == text => return &node.text,
            Some(node) => link = &node.next,
            // Whoever wins a race for the link, the next turn looks at what is there.
            None => drop(link.set(Box::new(Node { text: text.clone(), next: OnceLock::new() }))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::intern;

    #[test]
    fn a_string_is_stored_once() {
        let first = intern("first");
        assert_eq!(intern("second"), c"second");
        assert!(std::ptr::eq(first, intern("first")));
    }
}
