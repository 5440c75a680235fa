//! Single sign-on: checks a JSON Web Token, and finds the tenant and the subject that it stands for.

mod provider;

use anteroom_config::Jwt;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{AlgorithmFamily, Header, Validation};
use serde_json::Value;

pub use self::provider::Provider;
use self::provider::SigningKey;
use crate::lifecycle::Rejection;

/// How far the provider's clock may be from the gateway's, in seconds.
const LEEWAY: u64 = 30;
/// As in OpenID Connect.
const MAX_SUBJECT_BYTES: usize = 255;

/// A credential that has the form of a token. Nothing in it is trusted yet.
pub struct Token<'a> {
    text: &'a [u8],
    header: Header,
}

/// What a valid token says.
pub struct Claims(Value);

fn invalid(why: impl std::fmt::Display) -> Rejection {
    Rejection::InvalidToken(format!("The token {why}."))
}

impl<'a> Token<'a> {
    pub fn parse(text: &'a [u8]) -> Option<Self> {
        jsonwebtoken::decode_header(text).ok().map(|header| Self { text, header })
    }

    fn may_be_signed_by(&self, SigningKey { id, algorithm, key }: &SigningKey) -> bool {
        key.family() == self.header.alg.family()
            && (self.header.kid.is_none() || self.header.kid == *id)
            && algorithm.as_ref().is_none_or(|name| name.parse().ok() == Some(self.header.alg))
    }

    /// `None` if none of these keys has signed it.
    fn check(&self, config: &Jwt, keys: &[SigningKey]) -> Option<Result<Claims, Rejection>> {
        let mut rules = Validation::new(self.header.alg);
        rules.set_issuer(&[&config.issuer]);
        rules.set_audience(&[&config.audience]);
        rules.set_required_spec_claims(&["iss", "aud", "exp"]);
        (rules.validate_nbf, rules.leeway) = (true, LEEWAY);
        keys.iter().filter(|key| self.may_be_signed_by(key)).find_map(|key| {
            let why = match jsonwebtoken::decode(self.text, &key.key, &rules) {
                Ok(token) => return Some(Ok(Claims(token.claims))),
                Err(error) => match error.kind() {
                    ErrorKind::InvalidSignature => return None,
                    ErrorKind::ExpiredSignature => "has expired".to_owned(),
                    ErrorKind::ImmatureSignature => "is not valid yet".to_owned(),
                    ErrorKind::InvalidIssuer => "is from another issuer".to_owned(),
                    ErrorKind::InvalidAudience => "is for another audience".to_owned(),
                    ErrorKind::MissingRequiredClaim(name) => format!("has no `{name}`"),
                    _ => "is malformed".to_owned(),
                },
            };
            Some(Err(invalid(why)))
        })
    }

    /// A token that no known key has signed waits for the keys to be fetched again, since they may have rotated.
    pub async fn verify(&self, config: &Jwt, provider: &Provider) -> Result<Claims, Rejection> {
        if self.header.alg.family() == AlgorithmFamily::Hmac {
            return Err(invalid("must be signed with a public-key algorithm, such as RS256"));
        }
        if let Some(verdict) = provider.keys().and_then(|keys| self.check(config, &keys)) {
            return verdict;
        }
        provider.refresh(|keys| self.check(config, keys).is_some()).await;
        let keys = provider.keys().ok_or(Rejection::ProviderUnavailable)?;
        self.check(config, &keys).unwrap_or_else(|| Err(invalid("is not signed by the provider")))
    }
}

impl Claims {
    /// A name with dots is taken whole first, as URLs are, and then as a path.
    fn get(&self, name: &str) -> &Value {
        self.0
            .get(name)
            .unwrap_or_else(|| name.split('.').fold(&self.0, |value, part| &value[part]))
    }

    pub fn subject(&self, config: &Jwt) -> Result<&str, Rejection> {
        let is_plain = |name: &&str| {
            (1..=MAX_SUBJECT_BYTES).contains(&name.len()) && !name.contains(char::is_control)
        };
        let subject = self.get(&config.subject_claim).as_str().filter(is_plain);
        subject
            .ok_or_else(|| invalid(format!("has no `{}` that can be a name", config.subject_claim)))
    }

    /// The names of the tenants that it claims, whether or not they are configured.
    pub fn tenants<'a>(&'a self, config: &'a Jwt) -> impl Iterator<Item = &'a str> {
        let claim = self.get(&config.tenant_claim);
        let values = claim.as_array().map_or(std::slice::from_ref(claim), Vec::as_slice);
        values.iter().filter_map(Value::as_str).filter_map(|value| match &config.tenants {
            Some(tenants) => tenants.get(value).map(String::as_str),
            None => Some(value),
        })
    }
}
