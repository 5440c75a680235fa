//! A gateway's admin port whose `/signals` report the load that the test sets.

use anteroom_admission::{BackendSignals, ClassSignals, PoolSignals, Signals};

use super::*;

/// Requests a second that one replica can serve.
const EACH: f64 = 100.0;

pub struct FakeSignals {
    pub url: String,
    /// Demand in replicas, all of it refused. With `None` it never answers.
    demand: Arc<Mutex<Option<f64>>>,
    /// Best-effort requests that wait.
    backlog: Arc<Mutex<f64>>,
}

impl FakeSignals {
    pub async fn start(demand: Option<f64>) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, demand) =
            (format!("http://{}", listener.local_addr().unwrap()), Arc::new(Mutex::new(demand)));
        let (began, counted) = (Instant::now(), Arc::new(Mutex::new((0.0, 0.0))));
        let (instance, own) = (url.clone(), demand.clone());
        let backlog = Arc::new(Mutex::new(0.0));
        let waiting = backlog.clone();
        let answer = async move || {
            let Some(demand) = *own.lock().unwrap() else { return std::future::pending().await };
            let (uptime, mut counted) = (began.elapsed().as_secs_f64(), counted.lock().unwrap());
            *counted = (uptime, counted.1 + (uptime - counted.0) * demand * EACH);
            let (mut class, total) = (ClassSignals::default(), counted.1);
            class.totals.offered_requests = total as u64;
            class.totals.refused_requests = total as u64;
            class.totals.offered_work = total;
            let waiting_work = *waiting.lock().unwrap();
            let batch = ClassSignals {
                best_effort: true,
                queue_depth: waiting_work as u64,
                waiting_work,
                ..ClassSignals::default()
            };
            let (classes, backends) = (vec![class, batch], vec![BackendSignals::default()]);
            let pool = PoolSignals {
                name: "p".into(),
                capacity: Some(EACH),
                classes,
                backends,
                ..PoolSignals::default()
            };
            axum::Json(Signals { instance, uptime, pools: vec![pool] })
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        Self { url, demand, backlog }
    }

    pub fn set(&self, demand: Option<f64>) {
        *self.demand.lock().unwrap() = demand;
    }

    pub fn set_backlog(&self, requests: f64) {
        *self.backlog.lock().unwrap() = requests;
    }

    /// An autoscaler named `x` that reads it, for the Deployment `x`.
    pub fn autoscaler(&self, namespace: &str, patch: Value) -> Value {
        let spec = json!({
            "targetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "x"}, "pool": "p", "gateways": {"urls": [self.url]},
            "minReplicas": 0, "maxReplicas": 240, "windows": {"surge": "2s", "scaleDown": "3s"},
        });
        let metadata = json!({"name": "x", "namespace": namespace});
        json!({"apiVersion": "anteroom.dev/v1alpha1", "kind": "InferenceAutoscaler", "metadata": metadata, "spec": merged(spec, patch)})
    }
}
