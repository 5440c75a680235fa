//! On SQLite. The tests of the built program run the same statements on PostgreSQL too.

use std::path::Path;

use anteroom_config::{Budget, Period, Price};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use crate::ledger::MAX_UNWRITTEN;
use crate::*;

/// 2026-11-01T00:00:00Z.
const NOVEMBER: Time = 1_793_491_200;
const HOUR: Time = 3600;

fn open(folder: &Path) -> Store {
    let config = serde_json::from_value(json!({"path": folder.join("a #?%.db")})).unwrap();
    Store::new(&config).unwrap()
}

fn charge(time: Time, tenant: &str, key: &str, tokens: u64) -> Charge {
    let price = Price { input: "0.100001".parse().unwrap(), ..Price::default() };
    let (hour, model) = (Span::Hour.start(time), "m".into());
    let account = Account { hour, tenant: tenant.into(), key: key.into(), model };
    (account, Tally::of_request([tokens, 0, 0], Some(price)))
}

async fn report(store: &Store, query: &[(&str, &str)]) -> Report {
    let query = Query::parse(NOVEMBER, query.iter().copied()).unwrap();
    store.report(None, query).await.unwrap().unwrap()
}

#[tokio::test]
async fn any_range_of_hours_adds_up_to_its_charges() {
    let (folder, mut random) = (tempfile::tempdir().unwrap(), StdRng::seed_from_u64(1));
    let (store, ledger) = (open(folder.path()), Ledger::default());
    let mut time = || NOVEMBER + random.random_range(-1000..2000) * HOUR;
    let charges =
        Vec::from_iter((0..1200).map(|n| charge(time(), "t", ["a", "b"][n % 2], n as u64)));
    charges.iter().for_each(|charge| ledger.charge(charge.clone()));
    while ledger.backlog().0 > 0 {
        ledger.exchange(NOVEMBER, &store).await.unwrap();
    }
    for by in ["key", "hour", "day,key", "month"].repeat(8) {
        let (one, other) = (time(), time());
        let range = one.min(other)..one.max(other) + HOUR;
        let mut expected = Tally::default();
        let own = charges.iter().filter(|(it, _)| range.contains(&it.hour) && &*it.key == "a");
        own.for_each(|(_, tally)| expected.add(tally));
        let [from, to] = [range.start, range.end].map(rfc3339);
        let found = report(&store, &[("from", &from), ("to", &to), ("by", by), ("key", "a")]).await;
        assert_eq!(found.total(), expected, "{by} from {from} to {to}");
        assert!(found.rows.is_sorted_by(|a, b| a.0 < b.0));
    }
}

#[tokio::test]
async fn exchanges_that_are_cut_short_anywhere_lose_nothing_and_count_nothing_twice() {
    let folder = tempfile::tempdir().unwrap();
    let gateways = [(); 2].map(|()| (open(folder.path()), Ledger::default()));
    for (store, _) in &gateways {
        store.open().await.unwrap();
    }
    for round in 0..80 {
        let (store, ledger) = &gateways[round % 2];
        ledger.charge(charge(NOVEMBER, "t", "k", 10));
        let (mut exchange, mut polls) = (Box::pin(ledger.exchange(NOVEMBER, store)), round % 23);
        std::future::poll_fn(|context| match polls.checked_sub(1) {
            Some(left) => {
                polls = left;
                exchange.as_mut().poll(context).map(drop)
            }
            None => std::task::Poll::Ready(()),
        })
        .await;
    }
    for (store, ledger) in gateways.iter().cycle().take(6) {
        ledger.exchange(NOVEMBER, store).await.unwrap();
    }
    let total = report(&gateways[0].0, &[]).await.total();
    assert_eq!((total.requests, total.cost.to_string()), (80, "0.0000800008".into()));
    for (_, ledger) in &gateways {
        assert_eq!(ledger.spent(NOVEMBER, "t", Some("k")), Spent { day: total, month: total });
    }
}

#[test]
fn a_budget_starts_anew_with_its_day_or_month() {
    let (ledger, last_second) = (Ledger::default(), NOVEMBER + 30 * DAY - 1);
    let budgets =
        [Period::Day, Period::Month].map(|period| Budget { period, tokens: Some(10), cost: None });
    let exhausted = |now, key| {
        let standings = ledger.standings(now, ("t", key), &budgets).filter(Standing::is_exhausted);
        Vec::from_iter(standings.map(|it| rfc3339(it.resets_at)))
    };
    ledger.charge(charge(NOVEMBER, "t", "a", 9));
    assert!(exhausted(NOVEMBER, None).is_empty());
    ledger.charge(charge(NOVEMBER, "t", "b", 1));
    assert_eq!(exhausted(NOVEMBER, None), ["2026-11-02T00:00:00Z", "2026-12-01T00:00:00Z"]);
    assert_eq!(exhausted(last_second, None), ["2026-12-01T00:00:00Z"]);
    assert!(
        exhausted(NOVEMBER, Some("a")).is_empty() && exhausted(last_second + 1, None).is_empty()
    );
}

#[test]
fn beyond_its_bound_the_ledger_still_has_each_tenant_s_total() {
    let (ledger, charges) = (Ledger::default(), MAX_UNWRITTEN + 500);
    (0..charges).for_each(|key| ledger.charge(charge(NOVEMBER, "t", &key.to_string(), 1)));
    assert_eq!(ledger.backlog(), (MAX_UNWRITTEN + 1, 0));
    assert_eq!(ledger.unwritten().iter().map(|it| it.1.requests).sum::<u64>(), charges as u64);
}

#[test]
fn a_query_with_a_mistake_names_it() {
    let mistakes = [
        ("from", "11/30/2026"),
        ("to", "2026-11-02T10:30"),
        ("by", "team"),
        ("tenat", "a"),
        ("from", "éééé"),
    ];
    for (name, value) in mistakes {
        assert!(Query::parse(NOVEMBER, [(name, value)]).unwrap_err().contains(name), "{value}");
    }
    let last = Query::parse(NOVEMBER, [("month", "last")]).unwrap();
    assert_eq!((last.from, last.to), (NOVEMBER - 31 * DAY, NOVEMBER));
}

#[tokio::test]
async fn a_row_that_two_gateways_finish_has_one_result_and_one_charge() {
    let folder = tempfile::tempdir().unwrap();
    let ([first, second], now) = ([(); 2].map(|()| open(folder.path())), NOVEMBER);
    let [id, tenant, purpose, filename] = ["f", "t", "batch", "f"].map(str::to_owned);
    let file =
        File { id, tenant, purpose, filename, bytes: 1, created_at: now, expires_at: now + 9 };
    assert!(first.upload(now, &file, b"x", 9).await.unwrap());
    assert!(first.complete_file(now, &file).await.unwrap());
    let new = NewBatch {
        tenant: "t",
        key: "k",
        key_origin: "file",
        endpoint: "",
        input_file_id: "f",
        metadata: String::new(),
        output_life: DAY,
        expires_at: now + DAY,
    };
    let Created::Batch(batch) = first.create_batch(now, new, 9).await.unwrap() else { panic!() };
    assert!(!first.sweep_file(now + 10).await.unwrap(), "the batch has yet to read its file");
    let row = |line| NewRow {
        sort_key: Vec::new(),
        row: Row { line, custom_id: "1".into(), body: vec![] },
    };
    assert!(first.add_rows(&batch.id, &[row(1), row(2)]).await.unwrap());
    first.start_batch(now, &batch.id, 2, None).await.unwrap();

    first.renew_lease(now + LEASE).await.unwrap();
    let claim = async |store: &Store, now| {
        store.free_abandoned_rows(now).await.unwrap();
        store.claim_rows(now, &batch.id, 9, 9).await.unwrap().len()
    };
    let claims =
        [claim(&first, now).await, claim(&second, now).await, claim(&second, now + LEASE).await];
    assert_eq!(claims, [2, 0, 2]);
    let result = |line| {
        let (text, charge) = (format!("{line}\n").into(), Some(charge(now, "t", "k", 5)));
        RowResult { line, is_success: true, text, charge }
    };
    for (store, lines) in [(&second, [1, 1]), (&first, [1, 2]), (&second, [2, 2])] {
        store.add_results(now, &batch.id, &lines.map(result)).await.unwrap();
    }
    let batch = first.batch("t", &batch.id).await.unwrap().unwrap();
    assert_eq!((batch.status, batch.completed, batch.usage.input), (Status::Completed, 2, 10));
    assert_eq!(first.file(now, "t", &batch.output_file_id).await.unwrap().unwrap().bytes, 4);
    assert_eq!(report(&first, &[]).await.total().input, 10);

    while first.sweep_file(now + DAY).await.unwrap() {}
    assert_eq!(first.chunk(&batch.output_file_id, 0).await.unwrap(), None);
    first.sweep_records(now + 31 * DAY).await.unwrap();
    assert_eq!(first.batch("t", &batch.id).await.unwrap(), None);
}
