//! Reading a client's request.

pub mod body;
pub mod headers;
pub mod inspect;
pub mod rewrite;
pub mod route;
