//! Who holds which key, and who a request is from.

use std::collections::HashMap;
use std::sync::Arc;

use axum::http::{HeaderMap, header::AUTHORIZATION};
use base64::prelude::*;
use brim_accounting::{Account, Deferral};
use brim_backend::{Error, ErrorKind};
use sha2::{Digest, Sha256};
use uuid::Uuid;

pub const TENANT_HEADER: &str = "x-brim-tenant";
/// Where Anthropic's clients put the key.
pub const KEY_HEADER: &str = "x-api-key";

/// The SHA-256 of an API key.
pub type KeyHash = [u8; 32];

pub fn hash_key(key: &str) -> KeyHash {
    Sha256::digest(key).into()
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    Tenant(Arc<str>),
    /// Speaks for whichever tenant it names.
    Gateway,
    /// Sees everything, and generates nothing.
    Admin,
}

#[derive(Clone, Debug, Default)]
pub struct Access {
    pub keys: HashMap<KeyHash, Role>,
    /// With none, the API needs no key.
    pub accounts: HashMap<Arc<str>, Account>,
}

/// Someone who may use the API.
#[derive(Clone)]
pub struct Caller {
    pub request_id: Uuid,
    pub is_admin: bool,
    pub deferral: Option<Deferral>,
    account: Option<Account>,
}

impl Caller {
    /// The server itself, acting for a tenant. It books each answer once it has stored it.
    pub fn deferring(account: Account, deferral: Deferral) -> Self {
        Self {
            request_id: Uuid::now_v7(),
            is_admin: false,
            deferral: Some(deferral),
            account: Some(account),
        }
    }

    /// Empty for a key that is no tenant's.
    pub fn tenant(&self) -> &str {
        self.account.as_ref().map_or("", |account| &account.tenant)
    }

    pub fn account(&self) -> Result<&Account, Error> {
        self.account.as_ref().ok_or_else(|| match self.is_admin {
            true => Error::new(
                ErrorKind::Forbidden,
                "the admin key belongs to no tenant; use a tenant's key",
            ),
            false => Error::in_field(
                ErrorKind::Forbidden,
                TENANT_HEADER,
                "a gateway's key must name the tenant in this header",
            ),
        })
    }
}

impl Access {
    pub fn account_of(&self, key: &str) -> Option<&Account> {
        match self.keys.get(&hash_key(key))? {
            Role::Tenant(name) => self.accounts.get(name),
            Role::Gateway | Role::Admin => None,
        }
    }

    /// Fails if a reload to `new` would open the server, as a config file emptied by mistake would.
    pub fn check_successor(&self, new: &Self) -> anyhow::Result<()> {
        anyhow::ensure!(
            self.accounts.is_empty() || !new.accounts.is_empty(),
            "with no [[tenants]] the API would need no key; restart brim if that is meant"
        );
        anyhow::ensure!(
            !self.has_admin() || new.has_admin(),
            "with no admin key anyone could see the dashboard; restart brim if that is meant"
        );
        Ok(())
    }

    pub(crate) fn account(&self, tenant: &str) -> Option<Account> {
        match self.accounts.is_empty() {
            true => Some(Account::default()).filter(|only| *only.tenant == *tenant),
            false => self.accounts.get(tenant).cloned(),
        }
    }

    pub(crate) fn has_admin(&self) -> bool {
        self.keys.values().any(|role| *role == Role::Admin)
    }

    pub(crate) fn caller(&self, headers: &HeaderMap) -> Result<Caller, Error> {
        let role = self.role(headers);
        let is_admin = matches!(role, Ok(Role::Admin));
        let named = headers
            .get(TENANT_HEADER)
            .map(|name| String::from_utf8_lossy(name.as_bytes()));
        let refuse = |problem: String| {
            Err(Error::in_field(
                ErrorKind::Forbidden,
                TENANT_HEADER,
                problem,
            ))
        };
        let account = match (role, named.as_deref().map(str::trim)) {
            _ if self.accounts.is_empty() => Some(Account::default()),
            (Err(error), _) => return Err(error),
            (Ok(Role::Tenant(own)), named) if named.is_none_or(|name| name == &**own) => {
                self.accounts.get(own).cloned()
            }
            (Ok(Role::Gateway), Some(name)) => match self.accounts.get(name) {
                None => return refuse(format!("there is no tenant {name:.128}")),
                account => account.cloned(),
            },
            (Ok(_), Some(_)) => return refuse("only a gateway's key may name a tenant".into()),
            (Ok(_), None) => None,
        };
        Ok(Caller {
            request_id: Uuid::now_v7(),
            is_admin,
            deferral: None,
            account,
        })
    }

    /// For the dashboard and the metrics, which are open unless there is an admin key.
    pub(crate) fn check_admin(&self, headers: &HeaderMap) -> Result<(), Error> {
        match self.role(headers) {
            _ if !self.has_admin() => Ok(()),
            Ok(Role::Admin) => Ok(()),
            Ok(_) => Err(Error::new(
                ErrorKind::Forbidden,
                "this page needs the admin key",
            )),
            Err(_) => Err(Error::new(
                ErrorKind::NotAdmin,
                "this page needs the admin key, as a bearer token or as the password",
            )),
        }
    }

    fn role(&self, headers: &HeaderMap) -> Result<&Role, Error> {
        let unauthorized = |message| Error::new(ErrorKind::Unauthorized, message);
        let plain = headers.get(KEY_HEADER).and_then(|key| key.to_str().ok());
        let sent = [key(headers), plain.map(hash_key)];
        if sent == [None, None] {
            return Err(unauthorized(
                "this server needs an API key, as \"Authorization: Bearer KEY\" or \"x-api-key: KEY\"",
            ));
        }
        // An agent may send both, with another service's key in one.
        (sent.iter().flatten())
            .find_map(|key| self.keys.get(key))
            .ok_or_else(|| unauthorized("the API key is not one of this server's"))
    }
}

/// The key is a bearer token, or a password, which is the only way that a browser can send it.
fn key(headers: &HeaderMap) -> Option<KeyHash> {
    let (scheme, value) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    match &*scheme.to_ascii_lowercase() {
        "bearer" => Some(hash_key(value.trim())),
        "basic" => {
            let pair = String::from_utf8(BASE64_STANDARD.decode(value.trim()).ok()?).ok()?;
            Some(hash_key(pair.split_once(':')?.1.trim()))
        }
        _ => None,
    }
}
