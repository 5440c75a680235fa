//! The script in a real Redis, held to the same answers as the buckets in memory.

use std::process::{Child, Command, Stdio};

use anteroom_admission::{Bucket, Rate};
use anteroom_config::Limits;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::accounts::{Account, Action, KeyNames, LEASE_LIFE, Update, UpdateResult};

struct Redis {
    server: Child,
    connection: redis::Connection,
    _folder: tempfile::TempDir,
}

impl Redis {
    fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("socket");
        let mut command = Command::new("redis-server");
        command
            .args(["--port", "0", "--save", "", "--unixsocket"])
            .arg(&socket)
            .stdout(Stdio::null());
        let server = command.spawn().expect("redis-server is needed; `make test` installs it");
        let client = redis::Client::open(format!("unix://{}", socket.display())).unwrap();
        let connection = (0..3000).find_map(|_| {
            std::thread::sleep(std::time::Duration::from_millis(10));
            client.get_connection().ok()
        });
        Self { server, connection: connection.unwrap(), _folder: folder }
    }

    fn run(&mut self, now: f64, update: &Update) -> UpdateResult {
        UpdateResult(
            update
                .call(&KeyNames::new("t"), Some(1.8e9 + now))
                .invoke(&mut self.connection)
                .unwrap(),
        )
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}

fn accounts(tenant: &str, key: &Limits, own: &Limits) -> [Account; 2] {
    KeyNames::new("t").caller(tenant, "k", [key, own])
}

/// One step: at this time, take or give so many tokens under this limit a minute and burst.
type Vector = (f64, Action, f64, (u64, u64));

/// Whether each step was charged and the level after it, from Redis and from memory.
fn both(redis: &mut Redis, tenant: &str, vectors: &[Vector]) -> [Vec<(bool, f64)>; 2] {
    let rate = |(per_minute, burst)| Rate::new(Some(per_minute), Some(burst)).unwrap();
    let mut bucket = Bucket::full(0.0, rate(vectors[0].3));
    let step = |&(now, action, tokens, limit): &Vector| {
        let limits = Limits {
            tokens_per_minute: Some(limit.0),
            burst_tokens: Some(limit.1),
            ..Limits::default()
        };
        let charged = accounts(tenant, &limits, &Limits::default())
            .map(|account| (account, Some([1.0, tokens])));
        let result = redis.run(
            now,
            &Update { action, lease: String::new(), accounts: charged.into(), key: None },
        );
        if action == Action::Take {
            bucket.resize(now, rate(limit));
        }
        let pays = action == Action::Give || bucket.rate().wait(bucket.level(now), tokens) == 0.0;
        bucket.charge(now, if pays { tokens } else { 0.0 });
        let rounded = |level: f64| (level * 64.0).round() / 64.0;
        ((result.charged(), rounded(result.levels(0)[1])), (pays, rounded(bucket.level(now))))
    };
    let (shared, local) = vectors.iter().map(step).unzip();
    [shared, local]
}

#[test]
fn redis_and_memory_give_the_same_answers() {
    use Action::{Give, Take};
    let mut redis = Redis::start();
    let vectors = [
        ((0.0, Take, 60.0, (60, 100)), (true, 40.0)),
        ((0.0, Take, 60.0, (60, 100)), (false, 40.0)),
        ((20.0, Take, 60.0, (60, 100)), (true, 0.0)),
        ((20.0, Give, 250.0, (60, 100)), (true, -250.0)),
        ((30.0, Take, 1.0, (60, 100)), (false, -240.0)),
        ((30.0, Give, -1000.0, (60, 100)), (true, 100.0)),
        ((31.0, Take, 150.0, (60, 200)), (true, 50.0)),
        ((31.0, Take, 15.0, (60, 20)), (true, 5.0)),
        ((31.0, Give, 0.0, (6000, 900)), (true, 5.0)),
        ((32.0, Take, 50.0, (60, 200)), (false, 6.0)),
        ((9000.0, Take, 5.5, (60, 20)), (true, 14.5)),
    ];
    assert_eq!(
        both(&mut redis, "fixed", &vectors.map(|vector| vector.0)),
        [0, 1].map(|_| vectors.map(|vector| vector.1).to_vec())
    );

    let (mut random, mut now) = (StdRng::seed_from_u64(1), 0.0);
    let mut vector = || {
        now += f64::from(random.random_range(0..16)) / 4.0;
        let (action, least) = if random.random_bool(0.6) { (Take, 0) } else { (Give, -300) };
        (now, action, random.random_range(least..300).into(), (1200, 400))
    };
    let [shared, local] =
        both(&mut redis, "random {a:b}", &(0..1000).map(|_| vector()).collect::<Vec<_>>());
    assert_eq!(shared, local);
}

#[test]
fn leases_are_all_or_nothing_and_last_only_while_renewed() {
    let mut redis = Redis::start();
    let cap = |cap| Limits { max_concurrency: Some(cap), ..Limits::default() };
    let both = accounts("t", &cap(2), &cap(1));
    let mut leased =
        |now, action, lease| redis.run(now, &Update::lease_only(action, lease, &both)).leased();
    assert!(
        leased(0.0, Action::Take, "a")
            && leased(0.0, Action::Take, "a")
            && !leased(0.0, Action::Take, "b")
    );
    leased(5.0, Action::Keep, "a");
    assert!(
        !leased(LEASE_LIFE + 4.0, Action::Take, "b") && leased(LEASE_LIFE + 6.0, Action::Take, "c")
    );
    leased(17.0, Action::Give, "c");
    assert!(leased(17.0, Action::Take, "d"));
    let keys: Vec<String> = redis::cmd("KEYS").arg("*").query(&mut redis.connection).unwrap();
    for key in keys {
        let held: Vec<String> =
            redis::cmd("ZRANGE").arg(&key).arg(0).arg(-1).query(&mut redis.connection).unwrap();
        let life: i64 = redis::cmd("TTL").arg(&key).query(&mut redis.connection).unwrap();
        assert!(key.starts_with("t:v1:tenant:{t}") && held == ["d"] && life > 0, "{key}");
    }
}
