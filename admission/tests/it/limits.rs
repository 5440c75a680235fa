use anteroom_admission::*;

use crate::rig::*;

fn limited(key: &str, tenant: &str) -> String {
    format!(
        "pools: [{{name: p, backends: ['http://a'], max_concurrency_per_backend: 100}}]
tenants: [{{name: t, limits: {{{tenant}}}, keys: [{{name: a, KEY, limits: {{{key}}}}}, {{name: b, KEY}}]}}]"
    )
}

#[test]
fn tokens_are_reserved_then_charged_as_they_stream_then_settled() {
    let mut rig = Rig::new(&limited("tokens_per_minute: 600", ""));
    let ticket = rig.run(Ask { prompt: 100, output: 50, ..ASK });
    assert_eq!(rig.tokens_left(0, 0), 450.0);
    rig.admission.progress(0.0, ticket, 700);
    assert_eq!(rig.tokens_left(0, 0), -200.0);
    assert_eq!(
        rig.refused(ASK),
        Refusal {
            retry_after: 22.0,
            limit: Some(Limit { of: "key", field: "tokens_per_minute", value: 600 }),
            ..Refusal::forever(Reason::RateTokens)
        }
    );
    rig.finish(ticket, Ask { prompt: 90, output: 710, ..ASK }.served());
    assert_eq!(rig.tokens_left(0, 0), -200.0);
}

#[test]
fn key_and_tenant_pay_together_or_not_at_all() {
    let mut rig = Rig::new(&limited("tokens_per_minute: 600", "requests_per_minute: 1"));
    rig.run(Ask { key: 1, ..ASK });
    assert_eq!(
        rig.refused(ASK),
        Refusal {
            retry_after: 60.0,
            limit: Some(Limit { of: "tenant", field: "requests_per_minute", value: 1 }),
            ..Refusal::forever(Reason::RateRequests)
        }
    );
    assert_eq!(rig.tokens_left(0, 0), 600.0);
}

#[test]
fn a_reservation_is_at_most_a_bucket_and_a_larger_prompt_never_fits() {
    let mut rig = Rig::new(&limited("tokens_per_minute: 600, burst_tokens: 100", ""));
    assert_eq!(
        rig.refused(Ask { prompt: 101, ..ASK }),
        Refusal {
            limit: Some(Limit { of: "key", field: "burst_tokens", value: 100 }),
            ..Refusal::forever(Reason::ExceedsLimit)
        }
    );
    rig.run(Ask { output: 100_000, ..ASK });
    assert_eq!(rig.tokens_left(0, 0), 0.0);
}

#[test]
fn zero_allows_nothing() {
    for limit in
        ["requests_per_minute: 0, burst_requests: 5", "tokens_per_minute: 0", "max_concurrency: 0"]
    {
        assert!(Rig::new(&limited("", limit)).refused(ASK).retry_after.is_infinite(), "{limit}");
    }
}

#[test]
fn each_ending_has_its_price() {
    let mut rig = Rig::new(&limited("tokens_per_minute: 1000", ""));
    let mut price = |ending| {
        let ticket = rig.run(ASK);
        rig.admission.progress(0.0, ticket, 3);
        let paid = rig.finish(ticket, ending);
        (paid.requests, paid.prompt + paid.output)
    };
    let endings = [Ending::Unsent, Ending::Rejected, Ending::Interrupted(None), ASK.served()];
    assert_eq!(endings.map(&mut price), [(0, 0), (1, 0), (1, 13), (1, 20)]);
    assert_eq!(rig.tokens_left(0, 0), 967.0);
}

#[test]
fn a_reload_keeps_bucket_levels() {
    let mut rig = Rig::new(&limited("tokens_per_minute: 600", ""));
    rig.run(Ask { prompt: 400, output: 100, ..ASK });
    rig.reload(&limited("tokens_per_minute: 600, max_concurrency: 9", ""));
    assert_eq!(rig.tokens_left(0, 0), 100.0);
}
