//! The rules for a request's head that hyper leaves to its user.

use http::header::HOST;
use http::uri::Authority;
use http::{HeaderMap, Uri, Version};

use crate::lifecycle::Rejection;

/// The most that a request's target and headers may take.
pub const MAX_HEADER_BYTES: usize = 64 << 10;

/// hyper's own bound is on its buffer, which may be up to twice as large. RFC 9112 asks for exactly one `Host`,
/// since two proxies in a row might read different ones.
pub fn check(version: Version, uri: &Uri, headers: &HeaderMap) -> Result<(), Rejection> {
    let lines =
        headers.iter().map(|(name, value)| name.as_str().len() + value.len() + b": \r\n".len());
    if uri.path_and_query().map_or(0, |it| it.as_str().len()) + lines.sum::<usize>()
        > MAX_HEADER_BYTES
    {
        return Err(Rejection::HeadersTooLarge(MAX_HEADER_BYTES));
    }
    let mut hosts = headers.get_all(HOST).iter();
    let is_valid = match (hosts.next(), hosts.next()) {
        (Some(host), None) => host.is_empty() || Authority::try_from(host.as_bytes()).is_ok(),
        (None, _) => version != Version::HTTP_11,
        _ => false,
    };
    is_valid
        .then_some(())
        .ok_or(Rejection::invalid("A request must have exactly one valid `Host` header."))
}
