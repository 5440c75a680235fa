//! Recognises the usual request: a GET or POST in HTTP/1.1, with its head in one piece, whose body
//! has one plain length, and which asks nothing of its connection but to stay open.

use std::mem::MaybeUninit;

use http::Method;
use httparse::{Header, Request, Status};

use crate::handler::Head;

/// As many as hyper takes.
pub const MAX_HEADERS: usize = 100;

/// The head that `bytes` begin with, and its size.
pub fn recognise<'a>(
    bytes: &'a [u8],
    room: &'a mut [MaybeUninit<Header<'a>>; MAX_HEADERS],
) -> Option<(Head<'a>, usize)> {
    let mut request = Request::new(&mut []);
    let Ok(Status::Complete(size)) = request.parse_with_uninit_headers(bytes, room) else {
        return None;
    };
    let method = match (request.method?, request.version?) {
        ("POST", 1) => &Method::POST,
        ("GET", 1) => &Method::GET,
        _ => return None,
    };
    let target = request.path?;
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/-_.%=&:".contains(&byte);
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    if !path.starts_with('/') || !path.bytes().chain(query.bytes()).all(is_plain) {
        return None;
    }
    let mut length = None;
    for header in request.headers.iter() {
        let is = |name: &str| header.name.eq_ignore_ascii_case(name);
        if is("content-length") {
            if length.replace(number(header.value)?).is_some() {
                return None;
            }
        } else if is("transfer-encoding")
            || is("expect")
            || is("upgrade")
            || (is("connection") && !header.value.eq_ignore_ascii_case(b"keep-alive"))
        {
            return None;
        }
    }
    Some((Head { method, path, headers: request.headers, length: length.or(Some(0)) }, size))
}

/// Digits alone, where `parse` would take a sign too.
fn number(text: &[u8]) -> Option<u64> {
    text.first().filter(|first| first.is_ascii_digit())?;
    str::from_utf8(text).ok()?.parse::<u32>().ok().map(u64::from)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn is_usual(head: &str) -> bool {
        recognise(head.as_bytes(), &mut [MaybeUninit::uninit(); MAX_HEADERS]).is_some()
    }

    #[test]
    fn the_sdks_requests_are_usual_and_the_rest_are_left_to_hyper() {
        let head = "POST /v1/messages?beta=true HTTP/1.1\r\nHost: x\r\nConnection: keep-alive\r\n\
                    Content-Length: 12\r\n\r\n";
        assert!(is_usual(head) && is_usual("GET /v1/models/a%2Fb-3.1 HTTP/1.1\r\n\r\n"));
        let changes = [
            ("POST", "HEAD"),
            ("1.1", "1.0"),
            ("/v1", "http://x/v1"),
            ("?", "#"),
            ("keep-alive", "close"),
            ("12", "+12"),
            ("12\r\n", "12"),
            ("Host: x", "Content-Length: 12"),
            ("Host: x", "Transfer-Encoding: chunked"),
            ("Host: x", "Expect: 100-continue"),
            ("Host: x", "Upgrade: h2c"),
        ];
        for (from, to) in changes {
            assert!(!is_usual(&head.replace(from, to)), "{to}");
        }
    }

    const LINE: &str = "(POST|GET) /[a-z/%?]{0,4}[ -~]? HTTP/1\\.(0|1|1|1)\r?\n";
    const HEADER: &str = "(Content-Length|content-length|Connection|Transfer-Encoding|X-A|x-b)\
                          (: |: |:| :|:\t)([0-9]{1,3}|[0-9+, -]{0,3}|Keep-Alive|close|chunked|é) ?\r?\n";

    proptest! {
        #![proptest_config(crate::seeded(3000))]

        #[test]
        fn hyper_agrees_on_what_is_usual(line in LINE, headers in prop::collection::vec(HEADER, 0..4)) {
            crate::fuzz::head(format!("{line}{}\r\n", headers.concat()).as_bytes());
        }
    }
}
