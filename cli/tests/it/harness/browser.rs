//! Headless Chromium, driven over WebDriver.

use std::os::unix::fs::MetadataExt;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;

pub struct Browser {
    session: String,
    _driver: Process,
    _profile: tempfile::TempDir,
}

/// An expression for the panel with this title.
fn panel(title: &str) -> String {
    format!(
        "[...document.querySelectorAll('h2')].find(h => h.firstChild.data == {})?.parentNode",
        json!(title)
    )
}

impl Browser {
    pub async fn open(url: &str) -> Self {
        let (port, profile) = (free_port(), tempfile::tempdir().unwrap());
        let driver = Process::start(Command::new("chromedriver").arg(format!("--port={port}")));
        driver.stdout.containing("started successfully").await;
        let mut flags = vec![
            "--headless".to_owned(),
            "--hide-scrollbars".to_owned(),
            "--disable-dev-shm-usage".to_owned(),
            // Over a pipe, the browser ends with its driver.
            "--remote-debugging-pipe".to_owned(),
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1".to_owned(),
            "--no-proxy-server".to_owned(),
            format!("--user-data-dir={}", profile.path().display()),
        ];
        // Chromium does not start as root with its sandbox on.
        let is_root = profile.path().metadata().unwrap().uid() == 0;
        flags.extend(is_root.then(|| "--no-sandbox".to_owned()));
        let wanted = json!({"goog:chromeOptions": {"args": flags}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let mut browser = Self {
            session: format!("http://127.0.0.1:{port}/session"),
            _driver: driver,
            _profile: profile,
        };
        let started = browser.call("", json!({"capabilities": {"alwaysMatch": wanted}})).await;
        browser.session += &format!("/{}", started["sessionId"].as_str().unwrap());
        browser.call("/url", json!({"url": url})).await;
        browser
    }

    async fn call(&self, path: &str, body: Value) -> Value {
        let reply =
            direct().post(format!("{}{path}", self.session)).json(&body).send().await.unwrap();
        let (status, mut reply) = (reply.status(), reply.json::<Value>().await.unwrap());
        assert_eq!(status, 200, "{reply}");
        reply["value"].take()
    }

    async fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.call("/goog/cdp/execute", json!({"cmd": command, "params": parameters})).await
    }

    pub async fn evaluate(&self, expression: &str) -> Value {
        self.call("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
            .await
    }

    async fn act(&self, selector: &str, action: &str, body: Value) {
        let found =
            self.call("/element", json!({"using": "css selector", "value": selector})).await;
        let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.call(&format!("/element/{id}/{action}"), body).await;
    }

    /// Types into an element. A line's end is the Enter key.
    pub async fn type_into(&self, selector: &str, text: &str) {
        self.act(selector, "value", json!({"text": text.replace('\n', "\u{e007}")})).await;
    }

    pub async fn click(&self, selector: &str) {
        self.act(selector, "click", json!({})).await;
    }

    pub async fn reload(&self) {
        self.call("/refresh", json!({})).await;
    }

    pub async fn resize(&self, width: u32) {
        let screen =
            json!({"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", screen).await;
    }

    /// How far down the page the panel with this title ends, in pixels.
    pub async fn bottom_of(&self, title: &str) -> f64 {
        let bottom = format!("{}.getBoundingClientRect().bottom + scrollY", panel(title));
        self.evaluate(&bottom).await.as_f64().unwrap()
    }

    /// Waits until the panel with this title, or the page if that is empty, shows all the texts.
    /// Returns all that it shows.
    pub async fn shows(&self, title: &str, texts: &[&str]) -> String {
        let panel = panel(title);
        let script =
            format!("{}?.innerText ?? ''", if title.is_empty() { "document.body" } else { &panel });
        within(2 * PATIENCE, &format!("{title:?} to show {texts:?}"), async || {
            let shown = self.evaluate(&script).await.as_str()?.to_owned();
            texts.iter().all(|text| shown.contains(text)).then_some(shown)
        })
        .await
    }

    /// Checks the layout in both schemes at three widths, ending with the widest. Saves the pictures in `target/tmp`.
    pub async fn photograph(&self, name: &str) {
        let mut backgrounds = std::collections::BTreeSet::new();
        for (scheme, width) in
            [390, 820, 1280].into_iter().flat_map(|width| [("light", width), ("dark", width)])
        {
            let media = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
            self.devtools("Emulation.setEmulatedMedia", media).await;
            self.resize(width).await;
            let picture = self
                .devtools("Page.captureScreenshot", json!({"captureBeyondViewport": true}))
                .await;
            let file = format!("{}/{name}-{scheme}-{width}.png", env!("CARGO_TARGET_TMPDIR"));
            std::fs::write(
                &file,
                BASE64_STANDARD.decode(picture["data"].as_str().unwrap()).unwrap(),
            )
            .unwrap();
            let overflow = self.evaluate("[document.documentElement, ...document.querySelectorAll('section')].some(it => it.scrollWidth > it.clientWidth)").await;
            assert_eq!(overflow, false, "{file} scrolls sideways");
            backgrounds.insert(
                self.evaluate("[document.documentElement, document.body].map(it => getComputedStyle(it).backgroundColor)").await.to_string(),
            );
        }
        assert_eq!(backgrounds.len(), 2);
    }

    /// Checks a dashboard's layout, its text and the browser's log.
    pub async fn inspect(&self, name: &str) {
        self.photograph(name).await;
        let text = self.shows("", &["Live"]).await;
        assert!(
            !["undefined", "NaN", "null", "[object"].iter().any(|leak| text.contains(leak)),
            "{text}"
        );
        let log = self.call("/se/log", json!({"type": "browser"})).await;
        let mut errors = log.as_array().unwrap().iter().map(Value::to_string);
        assert!(errors.all(|error| error.contains("401 (Unauthorized)")), "{log:#}");
    }
}
