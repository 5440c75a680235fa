//! The headers that concern one connection, and so are passed on in neither direction.

/// The words of a header such as `Connection`, which may be given several times.
#[derive(Default)]
pub struct Words<'a>(pub Vec<&'a [u8]>);

impl Words<'_> {
    pub fn contains(&self, word: &str) -> bool {
        let mut words = self.0.iter().flat_map(|list| list.split(|&byte| byte == b','));
        words.any(|listed| listed.trim_ascii().eq_ignore_ascii_case(word.as_bytes()))
    }
}

/// `name` is in lower case, and `connection` is what the message's `Connection` header lists.
pub fn ends_here(name: &str, connection: &Words) -> bool {
    matches!(
        name,
        "connection"
            | "content-length"
            | "keep-alive"
            | "te"
            | "trailer"
            | "transfer-encoding"
            | "upgrade"
    ) || name.starts_with("proxy-")
        || name.starts_with("x-anteroom-")
        || (!connection.0.is_empty() && connection.contains(name))
}
