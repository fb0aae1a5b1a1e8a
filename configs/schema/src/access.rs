//! From `[[tenants]]` and `[keys]` to who may do what.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use brim_accounting::{Account, Quota};
use brim_gateway::{Access, Role};

use crate::{Config, KeyHash, Several};

const MAX_NAME_CHARACTERS: usize = 128;

pub fn access(Config { tenants, keys, .. }: &Config) -> Result<Access> {
    let mut access = Access::default();
    grant(&mut access, &keys.admin_sha256, Role::Admin)?;
    grant(&mut access, &keys.gateway_sha256, Role::Gateway)?;
    let has_gateway = access.keys.values().any(|role| *role == Role::Gateway);
    ensure!(
        !has_gateway || !tenants.is_empty(),
        "keys.gateway_sha256 is set, but there are no [[tenants]] for a gateway to name"
    );

    let mut numbers = HashMap::new();
    for (number, listed) in (1..).zip(tenants) {
        let name = listed
            .name
            .as_deref()
            .map(str::trim)
            .filter(|name| !name.is_empty());
        let name: Arc<str> = name
            .with_context(|| format!("[[tenants]] number {number} has no name"))?
            .into();
        ensure!(
            name.chars().count() <= MAX_NAME_CHARACTERS,
            "the name of [[tenants]] number {number} is over the limit of {MAX_NAME_CHARACTERS} characters"
        );
        ensure!(
            has_gateway || listed.api_key_sha256.is_some(),
            "the tenant {name} has no api_key_sha256"
        );
        grant(
            &mut access,
            &listed.api_key_sha256,
            Role::Tenant(name.clone()),
        )?;

        // A tenant may be listed again for another key, but its terms must stand in one place.
        let (weight, quota) = (listed.weight.map(f64::from), quota(listed));
        let (first, account) = (
            *numbers.entry(name.clone()).or_insert(number),
            Account {
                tenant: name.clone(),
                weight: weight.unwrap_or(1.0),
                quota: quota.clone(),
            },
        );
        let account = access.accounts.entry(name.clone()).or_insert(account);
        ensure!(
            weight.is_none_or(|weight| weight == account.weight),
            "the tenant {name} is listed with two weights"
        );
        ensure!(
            quota == account.quota || quota == Quota::default(),
            "the tenant {name} is listed with two sets of limits; put them all in [[tenants]] number {first}"
        );
        ensure!(
            quota.classes != Some(Vec::new()),
            "the tenant {name} has an empty list of classes"
        );
        ensure!(
            quota.models != Some(Vec::new()),
            "the tenant {name} has an empty list of models"
        );
    }
    Ok(access)
}

fn grant(access: &mut Access, hashes: &Option<Several<KeyHash>>, role: Role) -> Result<()> {
    let in_words = |role: &Role| match role {
        Role::Tenant(name) => format!("the tenant {name}"),
        Role::Gateway => "the gateway".into(),
        Role::Admin => "the admin".into(),
    };
    for hash in hashes.iter().flat_map(|hashes| &hashes.0) {
        if let Some(other) = access
            .keys
            .insert(hash.0, role.clone())
            .filter(|other| *other != role)
        {
            bail!(
                "{} and {} have the same key",
                in_words(&other),
                in_words(&role)
            );
        }
    }
    Ok(())
}

fn quota(listed: &crate::Tenant) -> Quota {
    Quota {
        requests_per_minute: listed.requests_per_minute.map(Into::into),
        max_concurrent: listed.max_concurrent.map(Into::into),
        max_usd_per_day: listed.max_usd_per_day.map(Into::into),
        max_usd_per_month: listed.max_usd_per_month.map(Into::into),
        classes: listed
            .classes
            .as_ref()
            .map(|classes| classes.0.iter().map(|class| class.0).collect()),
        models: (listed.models.as_ref())
            .map(|models| models.0.iter().map(|name| name.0.clone()).collect()),
        min_ttft: listed.min_ttft_ms.map(Into::into),
        min_tpot: listed.min_tpot_ms.map(Into::into),
    }
}
