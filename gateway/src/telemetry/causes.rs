//! The dashboard's rows on who was not served, and why.

use std::cmp::Reverse;

use anteroom_admission::{Limit, Prediction, Refusal};
use foldhash::HashMap;
use serde_json::{Value, json};

use super::Outcome;
use super::activity::Group;

const MAX_CAUSES: usize = 20;

pub fn describe(group: &Group) -> Value {
    let result = &group.result;
    json!({
        "tenant": group.tenant(), "key": group.caller.as_ref().map(|caller| &caller.key), "pool": result.pool,
        "class": result.class, "code": result.outcome.0, "dry_run": result.is_dry_run, "requests": group.requests,
        "limit": result.limit, "status": result.status, "bottleneck": group.bottleneck, "backend": group.backend,
        "model": group.requested_model, "id": group.id.as_str(), "retry_after": group.retry_after,
    })
}

fn describe_running(Prediction { tenant, key, class, pool, refusal }: &Prediction) -> Value {
    json!({
        "tenant": tenant, "key": key, "class": class, "pool": pool, "dry_run": true,
        "code": predicted_code(*refusal),
        "limit": refusal.and_then(|it| it.limit), "bottleneck": refusal.and_then(|it| it.bottleneck),
    })
}

fn predicted_code(refusal: Option<Refusal>) -> &'static str {
    refusal.map_or(Outcome::CANNOT_TELL.0, |it| it.reason.code())
}

/// What the requests of one row have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Cause<'a> {
    /// The tenant and the key.
    caller: Option<(&'a str, &'a str)>,
    class: Option<&'a str>,
    code: &'static str,
    limit: Option<Limit>,
    status: Option<u16>,
    pool: Option<&'a str>,
}

/// The request that a row shows.
enum Example<'a> {
    Ended(&'a Group),
    Running(&'a Prediction),
}

impl<'a> Example<'a> {
    fn cause(&self) -> Cause<'a> {
        let cause = match *self {
            Self::Ended(Group { caller, result, .. }) => Cause {
                caller: caller.as_ref().map(|it| (&*it.tenant, &*it.key)),
                class: result.class.as_deref(),
                code: result.outcome.0,
                limit: result.limit,
                status: result.status,
                pool: result.pool.as_deref(),
            },
            Self::Running(Prediction { tenant, key, class, pool, refusal }) => Cause {
                caller: Some((tenant, key)),
                class: Some(class),
                code: predicted_code(*refusal),
                limit: refusal.and_then(|it| it.limit),
                status: None,
                pool: Some(pool),
            },
        };
        // A limit is the same in any pool, and a request that is refused by its headers alone has none.
        Cause { pool: cause.pool.filter(|_| cause.limit.is_none()), ..cause }
    }
}

/// Who was not served and why, the most first: in fact, or by a dry run's prediction.
pub fn causes<'a>(
    groups: impl Iterator<Item = &'a Group>,
    running: &'a [Prediction],
    is_predicted: bool,
) -> Value {
    let ended = groups
        .filter(|it| it.result.outcome.is_failure() && it.result.is_dry_run == is_predicted)
        .map(|group| (group.requests, Example::Ended(group)));
    let running = running.iter().filter(|_| is_predicted).map(|it| (1, Example::Running(it)));
    let mut causes = HashMap::<Cause, (u64, Example)>::default();
    for (requests, example) in ended.chain(running) {
        let cause = example.cause();
        let earlier = causes.get(&cause).map_or(0, |it| it.0);
        causes.insert(cause, (earlier + requests, example));
    }
    let mut causes: Vec<_> = causes.into_iter().collect();
    causes.sort_unstable_by_key(|&(cause, (requests, _))| {
        (Reverse(requests), cause.caller.is_none(), cause)
    });
    let rows = causes.into_iter().take(MAX_CAUSES).map(|(_, (requests, example))| {
        let mut row = match example {
            Example::Ended(group) => describe(group),
            Example::Running(prediction) => describe_running(prediction),
        };
        row["requests"] = requests.into();
        row
    });
    rows.collect()
}
