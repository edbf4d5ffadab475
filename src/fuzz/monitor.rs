//! What comes in on local sockets: the replies of dynolog's daemon, and the requests of the tool.

use super::assert_printable;
use crate::observe::dynolog::{self, Reply};
use crate::observe::query::{self, AnyRequest, Request};
use crate::observe::trace::{Action, MAX_DURATION, Span};

pub fn monitor(input: &[u8]) {
    // The right size is hard to keep under mutation.
    let framed = [&(input.len() as u64).to_ne_bytes()[..], b"req", &[0; 29], input].concat();
    for datagram in [input, &framed] {
        match dynolog::parse_reply(datagram) {
            Ok(Reply::Trace(configuration)) => {
                let path = configuration.path(4242).into_os_string().into_string().unwrap();
                assert!(path.starts_with('/') && path.trim_end_matches(".json").ends_with("_4242"), "{path}");
                assert_printable(&path);
                check_span(configuration.span);
            }
            Ok(_) => {}
            Err(error) => assert_printable(&error),
        }
    }
    if let Ok(request) = AnyRequest::decode(input) {
        assert_eq!(AnyRequest::decode(&query::encode(&request)).as_ref(), Ok(&request));
        if let AnyRequest::Query(Request::Trace { action: Action::Start { span, .. }, .. }) = request {
            check_span(span);
        }
    }
}

fn check_span(span: Span) {
    const NEXT_STEP: u64 = 7;
    assert!(span.longest() <= MAX_DURATION);
    assert!(span.settle(NEXT_STEP).steps().is_none_or(|(first, end)| NEXT_STEP <= first && first <= end));
}
