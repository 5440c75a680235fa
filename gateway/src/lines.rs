//! Headers as HTTP/1.1 writes them, which is how nearly all of them leave the gateway.

/// Names are in lower case. No value may hold a line break, as none that was parsed does.
pub struct Lines(Vec<u8>);

impl Default for Lines {
    fn default() -> Self {
        // Room for a reply's, with the gateway's own.
        Self(Vec::with_capacity(512))
    }
}

impl Lines {
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Adds a header whose value `write` appends.
    pub fn push_with(&mut self, name: &str, write: impl FnOnce(&mut Vec<u8>)) {
        self.0.extend_from_slice(name.as_bytes());
        self.0.extend_from_slice(b": ");
        write(&mut self.0);
        self.0.extend_from_slice(b"\r\n");
    }

    pub fn push(&mut self, name: &str, value: &[u8]) {
        self.push_with(name, |line| line.extend_from_slice(value));
    }

    pub fn push_number(&mut self, name: &str, number: u64) {
        self.push_with(name, |line| write_number(line, number));
    }

    /// Adds a header if `is_wanted` says so of its name in lower case.
    pub fn push_if(&mut self, name: &str, value: &[u8], is_wanted: impl FnOnce(&[u8]) -> bool) {
        let start = self.0.len();
        self.0.extend(name.bytes().map(|byte| byte.to_ascii_lowercase()));
        if is_wanted(&self.0[start..]) { self.push("", value) } else { self.0.truncate(start) }
    }

    /// Each name and value.
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.0.split(|&byte| byte == b'\n').filter_map(|line| {
            let (name, rest) = line.split_at(memchr::memchr(b':', line)?);
            Some((name, rest[1..].trim_ascii()))
        })
    }
}

#[inline(never)]
pub fn write_number(text: &mut Vec<u8>, number: u64) {
    text.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}
