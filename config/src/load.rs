//! From a file to a [`Config`], with its secrets read.

use std::io;
use std::path::{Path, PathBuf};

use crate::{ANONYMOUS, Config, Digest, Key, Problem, Problems, Secret, Tenant, validate, yaml};

/// Where files and environment variables come from.
pub trait Source {
    fn read(&self, path: &Path) -> io::Result<String>;
    fn var(&self, name: &str) -> Option<String>;
}

/// This process's files and environment.
pub struct Host;

impl Source for Host {
    fn read(&self, path: &Path) -> io::Result<String> {
        std::fs::read_to_string(path)
    }

    fn var(&self, name: &str) -> Option<String> {
        std::env::var(name).ok()
    }
}

/// Reads and validates the gateway configuration at `path`.
pub fn load(path: &Path, source: &dyn Source) -> Result<Config, Problems> {
    let text = source.read(path).map_err(|error| Problems {
        file: path.display().to_string(),
        list: vec![Problem::new("", error)],
    })?;
    let mut config = parse(&text, path, source)?;
    config.files.push(path.to_owned());
    Ok(config)
}

/// Validates `text` as if it were the file at `path`, against whose folder other paths resolve.
pub fn parse(text: &str, path: &Path, source: &dyn Source) -> Result<Config, Problems> {
    let fail = |list| Problems { file: path.display().to_string(), list };
    let documents = yaml::documents(text).map_err(|problem| fail(vec![problem]))?;
    let document = match documents.as_slice() {
        [document] => document,
        [] => return Err(fail(vec![Problem::new("", "the file is empty; it needs `pools`")])),
        [_, second, ..] => {
            let problem = Problem::new("", "a second document starts here; a gateway takes one");
            return Err(fail(vec![Problem { line: Some(second.line()), ..problem }]));
        }
    };
    let folder = path.parent().unwrap_or(Path::new(""));
    let mut config = document
        .read(|config: &mut Config| {
            let mut reader = Reader { source, folder, files: Vec::new(), problems: Vec::new() };
            reader.resolve(config);
            config.files = reader.files;
            config.reread_credentials(source);
            reader.problems.extend(validate::check(config));
            reader.problems
        })
        .map_err(fail)?;
    for warning in &mut config.warnings {
        warning.line = Some(document.line_of(&warning.field));
    }
    if config.anonymous {
        add_anonymous_key(&mut config.tenants);
    }
    Ok(config)
}

impl Config {
    /// Reads the keys and the admin token that are kept in files. One whose file holds none is revoked, with
    /// an entry in `warnings`. Returns whether any has changed.
    pub fn reread_credentials(&mut self, source: &dyn Source) -> bool {
        let (mut warnings, mut has_changed) = (Vec::new(), false);
        let mut read = |field: &dyn Fn() -> String, whose: &str, path: &Path| {
            let text = source.read(path).map_err(|error| error.to_string());
            let secret = text.and_then(|text| secret_within(&text).map_err(str::to_owned));
            secret
                .map_err(|why| {
                    let message = format!("{}: {why}; {whose} is revoked", path.display());
                    warnings.push(Problem::new(field(), message));
                })
                .ok()
        };
        if let Some(Secret { file: Some(path), value, .. }) = &mut self.admin.token {
            let token = read(&|| "admin.token.file".to_owned(), "the admin token", path);
            let old = std::mem::replace(value, token.unwrap_or_default());
            has_changed |= old != *value;
        }
        for (t, tenant) in self.tenants.iter_mut().enumerate() {
            for (k, key) in tenant.keys.iter_mut().enumerate() {
                let Some(path) = &key.file else { continue };
                let whose = format!("key `{}` of tenant `{}`", key.name, tenant.name);
                let secret = read(&|| format!("tenants[{t}].keys[{k}].file"), &whose, path);
                let digest = secret.map(|secret| Digest::of(secret.as_bytes()));
                has_changed |= std::mem::replace(&mut key.sha256, digest) != digest;
            }
        }
        warnings.extend(validate::unserved_in_lists(self));
        self.warnings = warnings;
        has_changed
    }
}

fn secret_within(text: &str) -> Result<String, &'static str> {
    let value = Secret::within(text);
    let is_valid = !value.is_empty() && value.bytes().all(|it| it == b' ' || it.is_ascii_graphic());
    is_valid.then(|| value.to_owned()).ok_or("the secret must be one line of printable ASCII")
}

fn add_anonymous_key(tenants: &mut Vec<Tenant>) {
    let at = tenants.iter().position(|tenant| tenant.name == ANONYMOUS).unwrap_or_else(|| {
        tenants.push(Tenant::named(ANONYMOUS));
        tenants.len() - 1
    });
    tenants[at].keys.push(Key { name: ANONYMOUS.to_owned(), ..Key::default() });
}

/// Reads the secrets and other files that a configuration names.
struct Reader<'a> {
    source: &'a dyn Source,
    folder: &'a Path,
    files: Vec<PathBuf>,
    problems: Vec<Problem>,
}

impl Reader<'_> {
    fn resolve(&mut self, config: &mut Config) {
        if let Some(tls) = &mut config.tls {
            self.file("tls.cert", &mut tls.cert);
            self.file("tls.key", &mut tls.key);
        }
        if let Some(path) = &mut config.upgrade_socket {
            *path = self.folder.join(&path);
        }
        if let Some(token) = &mut config.admin.token {
            self.secret("admin.token", token);
        }
        if let Some(redis) = &mut config.redis {
            let sentinels = redis.sentinel.as_mut().and_then(|sentinel| sentinel.password.as_mut());
            sentinels
                .into_iter()
                .for_each(|password| self.secret("redis.sentinel.password", password));
            redis.password.iter_mut().for_each(|password| self.secret("redis.password", password));
            redis.ca_file.iter_mut().for_each(|path| _ = self.file("redis.ca_file", path));
        }
        if let Some(store) = &mut config.store {
            // Not one of `files`: a write to it is no reason to reload.
            store.path.iter_mut().for_each(|path| *path = self.folder.join(&path));
            store.url.iter_mut().for_each(|url| self.secret("store.url", url));
        }
        if let Some(path) = config.jwt.as_mut().and_then(|jwt| jwt.ca_file.as_mut()) {
            self.file("jwt.ca_file", path);
        }
        for (p, pool) in config.pools.iter_mut().enumerate() {
            if let Some(key) = &mut pool.api_key {
                self.secret(&format!("pools[{p}].api_key"), key);
            }
            if let Some(path) = &mut pool.ca_file {
                self.file(&format!("pools[{p}].ca_file"), path);
            }
        }
        for (t, tenant) in config.tenants.iter_mut().enumerate() {
            for (k, key) in tenant.keys.iter_mut().enumerate() {
                self.key(&format!("tenants[{t}].keys[{k}]"), key);
            }
        }
    }

    fn key(&mut self, field: &str, key: &mut Key) {
        match (&key.sha256, &key.env, &mut key.file) {
            (Some(_), None, None) => {}
            (None, None, Some(path)) => self.locate(path),
            (None, Some(_), None) => {
                let mut secret = Secret { env: key.env.clone(), ..Secret::default() };
                self.secret(field, &mut secret);
                key.sha256 =
                    (!secret.value.is_empty()).then(|| Digest::of(secret.value.as_bytes()));
            }
            _ => self.blame(field, "give exactly one of `sha256`, `env` and `file`"),
        }
    }

    fn secret(&mut self, field: &str, secret: &mut Secret) {
        let (field, text) = match (&secret.env, &mut secret.file) {
            (Some(name), None) => {
                let field = format!("{field}.env");
                let text = self.source.var(name);
                if text.is_none() {
                    self.blame(&field, "no environment variable of this name is set");
                }
                (field, text)
            }
            (None, Some(path)) => {
                let field = format!("{field}.file");
                let text = self.file(&field, path);
                (field, text)
            }
            _ => return self.blame(field, "give exactly one of `env` and `file`"),
        };
        match text.as_deref().map(secret_within) {
            Some(Ok(value)) => secret.value = value,
            Some(Err(why)) => self.blame(&field, why),
            None => {}
        }
    }

    /// Makes a path relative to the configuration's folder, and notes it as one to watch.
    fn locate(&mut self, path: &mut PathBuf) {
        *path = self.folder.join(&path);
        self.files.push(path.clone());
    }

    fn file(&mut self, field: &str, path: &mut PathBuf) -> Option<String> {
        self.locate(path);
        (self.source.read(path))
            .map_err(|error| self.blame(field, &format!("{}: {error}", path.display())))
            .ok()
    }

    fn blame(&mut self, field: &str, message: &str) {
        self.problems.push(Problem::new(field, message));
    }
}
