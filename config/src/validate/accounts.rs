//! The mistakes in the store, budgets, single sign-on and issued keys.

use std::collections::HashSet;

use super::Checker;
use crate::{Budget, Config, Key, Problem};

impl Config {
    /// The mistakes in a key that is about to be issued.
    pub fn check_issued(&self, key: &Key) -> Vec<Problem> {
        let mut checker = Checker { config: self, problems: Vec::new() };
        checker.key("", key, &mut HashSet::new());
        let is_bare = key.sha256.is_none() && key.env.is_none() && key.file.is_none();
        checker.require(
            is_bare,
            "",
            "",
            "the gateway makes the secret; omit `sha256`, `env` and `file`",
        );
        let is_addressable = !matches!(key.name.as_str(), "." | "..");
        checker.require(is_addressable, "", "name", "could not be given in a URL");
        for (m, name) in key.models.iter().flatten().enumerate() {
            let message = format!("nothing serves `{name}`");
            checker.require(self.may_answer_to(name), "", &format!("models[{m}]"), &message);
        }
        for problem in &mut checker.problems {
            problem.field = problem.field.trim_start_matches('.').to_owned();
        }
        checker.problems
    }
}

fn is_web_url(text: &str) -> bool {
    let url = text.parse::<http::Uri>();
    url.is_ok_and(|url| matches!(url.scheme_str(), Some("http" | "https")))
}

impl Checker<'_> {
    pub(super) fn store(&mut self) {
        let Some(store) = &self.config.store else { return };
        let is_one = store.path.is_some() != store.url.is_some();
        self.require(is_one, "store", "", "give exactly one of `path` and `url`");
        let url = store.url.as_ref().map_or("", |url| url.expose());
        let is_postgres = ["postgres://", "postgresql://"].iter().any(|it| url.starts_with(it));
        let message = "must hold a URL such as postgres://user:password@host/database";
        self.require(url.is_empty() || is_postgres, "store", ".url", message);
    }

    pub(super) fn budgets(&mut self, at: &str, budgets: &[Budget]) {
        let config = self.config;
        let message = "needs `store`, where usage is counted; add `store: {path: anteroom.db}`";
        self.require(budgets.is_empty() || config.store.is_some(), at, ".budgets", message);
        for (b, budget) in budgets.iter().enumerate() {
            let at = format!("{at}.budgets[{b}]");
            let has_limit = budget.tokens.is_some() || budget.cost.is_some();
            self.require(has_limit, &at, "", "give `tokens` or `cost`");
            let repeats = |earlier: &Budget| {
                earlier.period == budget.period
                    && (earlier.tokens.and(budget.tokens).is_some()
                        || earlier.cost.and(budget.cost).is_some())
            };
            let is_new = !budgets[..b].iter().take(4).any(repeats);
            self.require(is_new, &at, "", "an earlier budget has the same period and unit");
            let is_priced = config.models.iter().any(|model| model.price.is_some());
            let message = "would never be used, since no entry of `models` has a `price`";
            self.require(budget.cost.is_none() || is_priced, &at, ".cost", message);
        }
    }

    pub(super) fn jwt(&mut self) {
        let Some(jwt) = &self.config.jwt else { return };
        let is_found = jwt.jwks_url.is_some() || is_web_url(&jwt.issuer);
        let message = "must be a URL such as https://sso.example, unless `jwks_url` is given";
        self.require(is_found, "jwt", ".issuer", message);
        let is_url = jwt.jwks_url.as_deref().is_none_or(is_web_url);
        self.require(is_url, "jwt", ".jwks_url", "must be a URL such as https://sso.example/keys");
        let texts = [
            (".issuer", &jwt.issuer),
            (".audience", &jwt.audience),
            (".tenant_claim", &jwt.tenant_claim),
            (".subject_claim", &jwt.subject_claim),
        ];
        for (field, text) in texts {
            self.require(!text.is_empty(), "jwt", field, "is empty");
        }
        let names: HashSet<_> = self.config.tenants.iter().map(|tenant| &tenant.name).collect();
        for (value, tenant) in jwt.tenants.iter().flatten() {
            self.require(names.contains(tenant), "jwt.tenants.", value, "names no tenant");
        }
        self.entitlement("jwt", None, &jwt.limits);
        self.budgets("jwt", &jwt.budgets);
    }
}
