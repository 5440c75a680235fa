//! Puts a dashboard's files together as one document that can load nothing else.

use anteroom_config::Digest;
use axum::http::{HeaderName, header};
use axum::response::Html;
use base64::prelude::{BASE64_STANDARD, Engine};

const SHELL: &str = include_str!("../dashboard/shell.html");
const STYLE: &str = include_str!("../dashboard/style.css");
const LIBRARIES: [&str; 3] = [
    include_str!("../dashboard/elements.js"),
    include_str!("../dashboard/chart.js"),
    include_str!("../dashboard/poll.js"),
];

#[derive(Clone, Copy)]
pub enum Page {
    Gateway,
    Controller,
}

impl Page {
    pub(crate) fn document(self) -> ([(HeaderName, String); 2], Html<String>) {
        let own = match self {
            Self::Gateway => concat!(
                include_str!("../dashboard/advice.js"),
                include_str!("../dashboard/verdict.js"),
                include_str!("../dashboard/pools.js"),
                include_str!("../dashboard/tenants.js"),
                include_str!("../dashboard/requests.js"),
                include_str!("../dashboard/gateway.js")
            ),
            Self::Controller => include_str!("../dashboard/controller.js"),
        };
        // The modules are joined into one script, so their imports of each other are removed.
        let lines = LIBRARIES.into_iter().chain([own]).flat_map(str::lines);
        let script =
            lines.filter(|line| !line.starts_with("import ")).collect::<Vec<_>>().join("\n");
        let hash = |text: &str| BASE64_STANDARD.encode(Digest::of(text.as_bytes()).0);
        let policy = format!(
            "default-src 'none'; script-src 'sha256-{}'; style-src 'sha256-{}'; connect-src 'self'; \
             img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
            hash(&script),
            hash(STYLE)
        );
        let headers = [
            (header::CONTENT_SECURITY_POLICY, policy),
            (header::CACHE_CONTROL, "no-store".to_owned()),
        ];
        (headers, Html(SHELL.replace("/*style*/", STYLE).replace("/*script*/", &script)))
    }
}
