//! Keeps a tenant off a node that another uses, or has used since its last reset.

use anteroom_config::Digest;
use anteroom_config::policy::Policy;

use super::{Outcome, fit, given, headroom};
use crate::inventory::node::RESET_MARKER;
use crate::inventory::{Kind, Node};
use crate::policy::json::is_label_value;
use crate::policy::{RuleInput, Wait};

pub const NAME: &str = "tenantIsolation";
/// Stands for several tenants. No tenant is called this.
pub const MIXED: &str = "*";

/// The tenant that has used a node since its last reset; [`MIXED`] if several have.
pub fn tenant_of_node<'a>(policy: &'a Policy, node: &'a Node) -> Option<&'a str> {
    let present = node.pods.iter().filter(|pod| !pod.units.is_empty()).map(|pod| &pod.namespace);
    let present = present.chain(&node.unrecorded_namespace).map(|name| policy.tenant_of(name));
    let mut all = node.last_tenant.as_deref().filter(|_| !node.is_reset).into_iter().chain(present);
    let first = all.next()?;
    Some(if all.all(|other| other == first) { first } else { MIXED })
}

/// Whether pods run on a node that is not theirs alone.
pub fn is_breached(policy: &Policy, node: &Node) -> bool {
    !node.pods.is_empty() && tenant_of_node(policy, node) == Some(MIXED)
}

/// A tenant's name as a label's value, hashed if it is not a valid one.
pub fn label_value(tenant: &str) -> String {
    match is_label_value(tenant) {
        true => tenant.to_owned(),
        false => Digest::of(tenant.as_bytes()).to_string()[..32].to_owned(),
    }
}

/// The tenant that has a node or is on its way to it. If there are several, one that is not `own`.
pub fn claimant<'a>(input: &'a RuleInput, name: &str, node: &'a Node) -> Option<&'a str> {
    let (policy, own) = (input.policy, input.policy.tenant_of(input.namespace));
    let reserved = input.reservations_on(name).iter().map(|(one, _)| &one.namespace);
    let coming = node.expected.iter().map(|pod| &pod.namespace).chain(reserved);
    let all =
        tenant_of_node(policy, node).into_iter().chain(coming.map(|name| policy.tenant_of(name)));
    all.min_by_key(|tenant| *tenant == own)
}

pub fn qualifies(input: &RuleInput, name: &str, node: &Node) -> bool {
    claimant(input, name, node)
        .is_none_or(|tenant| tenant == input.policy.tenant_of(input.namespace))
}

pub fn judge(input: &RuleInput) -> Option<Outcome> {
    if !input.policy.tenant_isolation {
        return None;
    }
    given(input, &[Kind::Pod, Kind::Node], || {
        let needs_headroom = input.is_enforced(headroom::NAME) && headroom::applies(input);
        let mut nodes = input
            .candidates_with(|node| fit::may_fit(input, node))
            .filter(|(name, node)| !needs_headroom || headroom::qualifies(input, name, node));
        if nodes.clone().next().is_none() || nodes.any(|(name, node)| qualifies(input, name, node))
        {
            return None;
        }
        let reset = format!("reset and marked `{RESET_MARKER}=true`");
        let message = format!(
            "every node that it could land on is in use or was last used by another tenant; have one {reset}"
        );
        Some(Outcome::Full(message, Wait::until(format!("a node that is new, or {reset}"))))
    })
}
