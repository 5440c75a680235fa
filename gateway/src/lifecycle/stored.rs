//! The ids of responses that an engine may store. Each belongs to its tenant, and names its backend.
//!
//! The gateway keeps nothing, so any gateway can read any id. A client sees the engine's id, then `_`, the
//! backend's mark and the tenant's. A client could forge that ending, so the engine is also asked for an id that
//! begins with the tenant's mark, which cannot be changed without naming another response.

use super::{Caller, Rejection};

const PREFIX: &str = "resp_ar";
const BACKEND_MARK: usize = 8;
const TENANT_MARK: usize = 12;

/// What a `previous_response_id` stands for.
pub struct Previous<'a> {
    pub engine_id: &'a str,
    pub backend_mark: Option<&'a str>,
}

pub fn tenant_mark(caller: &Caller) -> String {
    caller.scope(b"\nresponses")[..TENANT_MARK].to_owned()
}

/// The id that vLLM and SGLang are asked to give a new response.
pub fn new_engine_id(tenant_mark: &str) -> String {
    format!("{PREFIX}{tenant_mark}{}", hex::encode(rand::random::<[u8; 10]>()))
}

pub fn suffix(backend_mark: &str, tenant_mark: &str) -> String {
    format!("_{backend_mark}{tenant_mark}")
}

/// With one tenant, an id that did not come through the gateway is passed on as it is.
pub fn read<'a>(
    id: &'a str,
    tenant_mark: &str,
    is_only_tenant: bool,
) -> Result<Previous<'a>, Rejection> {
    let own = id.rsplit_once('_').and_then(|(engine_id, marks)| {
        let backend_mark =
            marks.strip_suffix(tenant_mark).filter(|mark| mark.len() == BACKEND_MARK);
        let is_own = is_only_tenant
            || engine_id.strip_prefix(PREFIX).is_some_and(|rest| rest.starts_with(tenant_mark));
        (is_own && backend_mark.is_some()).then_some(Previous { engine_id, backend_mark })
    });
    let unmarked = is_only_tenant.then_some(Previous { engine_id: id, backend_mark: None });
    own.or(unmarked).ok_or(Rejection::ResponseNotFound)
}
