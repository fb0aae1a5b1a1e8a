//! Finished responses, kept in memory within a size and an age. A tenant sees only its own.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use brim_backend::Error;
use uuid::Uuid;

use super::item::Item;
use crate::access::Caller;
use crate::gateway::Gateway;
use crate::settings::Limits;

pub const ID_PREFIX: &str = "resp_";
/// Why an id may be unknown. It says nothing of other tenants' responses.
pub const NOT_STORED: &str = "a response is kept unless store is false, until it is deleted, passes \
    server.response_retention_ms, makes way in server.response_store_mib, or the server restarts";
/// How often expired responses are freed on a server that nobody calls.
const SWEEP: Duration = Duration::from_secs(10);

pub struct Stored {
    pub json: String,
    /// The whole conversation before it, so that it outlives the responses that it continues.
    pub input: Vec<Arc<Item>>,
    pub output: Vec<Arc<Item>>,
    /// An item that several responses share counts for each of them.
    bytes: usize,
}

impl Stored {
    pub fn new(json: String, input: Vec<Arc<Item>>, output: Vec<Arc<Item>>) -> Self {
        let items = input.iter().chain(&output).map(|item| item.bytes());
        Self {
            bytes: json.len() + items.sum::<usize>(),
            json,
            input,
            output,
        }
    }
}

#[derive(Default)]
pub struct ResponseStore(Mutex<Tenants>);

impl ResponseStore {
    /// Never resolves.
    pub async fn keep_expiring(gateway: &Gateway) {
        loop {
            tokio::time::sleep(SWEEP).await;
            drop(gateway.responses.within(&gateway.settings().limits));
        }
    }

    /// First drops whatever is past `limits`.
    fn within(&self, limits: &Limits) -> MutexGuard<'_, Tenants> {
        let mut tenants = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        tenants.expire(Instant::now(), limits.response_retention);
        tenants.shrink_to(limits.response_store_bytes);
        tenants
    }
}

/// One tenant's view of the store.
pub struct TenantStore {
    gateway: Arc<Gateway>,
    tenant: Arc<str>,
}

impl TenantStore {
    pub fn of(gateway: &Arc<Gateway>, caller: &Caller) -> Result<Self, Error> {
        Ok(Self {
            gateway: gateway.clone(),
            tenant: caller.account()?.tenant.clone(),
        })
    }

    pub fn is_on(&self) -> bool {
        self.gateway.settings().limits.response_store_bytes > 0
    }

    pub fn find(&self, id: &str) -> Option<Arc<Stored>> {
        self.get(parse_id(id)?)
    }

    pub fn get(&self, id: Uuid) -> Option<Arc<Stored>> {
        self.lock().get(&self.tenant, id)
    }

    pub fn remove(&self, id: &str) -> Option<Arc<Stored>> {
        self.lock().remove(&self.tenant, parse_id(id)?)
    }

    /// Says whether there was room.
    pub fn insert(&self, id: Uuid, stored: Stored) -> bool {
        let most = self.gateway.settings().limits.response_store_bytes;
        (self.lock()).insert(&self.tenant, id, stored, Instant::now(), most)
    }

    fn lock(&self) -> MutexGuard<'_, Tenants> {
        (self.gateway.responses).within(&self.gateway.settings().limits)
    }
}

fn parse_id(id: &str) -> Option<Uuid> {
    id.strip_prefix(ID_PREFIX)?.parse().ok()
}

#[derive(Default)]
struct Tenants(HashMap<Arc<str>, Responses>);

#[derive(Default)]
struct Responses {
    by_age: BTreeMap<(Instant, Uuid), Arc<Stored>>,
    stored_at: HashMap<Uuid, Instant>,
    bytes: usize,
}

impl Tenants {
    fn get(&self, tenant: &str, id: Uuid) -> Option<Arc<Stored>> {
        let own = self.0.get(tenant)?;
        own.by_age.get(&(*own.stored_at.get(&id)?, id)).cloned()
    }

    fn remove(&mut self, tenant: &str, id: Uuid) -> Option<Arc<Stored>> {
        self.0.get_mut(tenant)?.remove(id)
    }

    fn insert(
        &mut self,
        tenant: &Arc<str>,
        id: Uuid,
        stored: Stored,
        now: Instant,
        most: usize,
    ) -> bool {
        if stored.bytes > most {
            return false;
        }
        let own = self.0.entry(tenant.clone()).or_default();
        own.bytes += stored.bytes;
        own.stored_at.insert(id, now);
        own.by_age.insert((now, id), stored.into());
        self.shrink_to(most);
        self.get(tenant, id).is_some()
    }

    fn expire(&mut self, now: Instant, retention: Duration) {
        self.0.retain(|_, own| {
            while let Some((_, id)) = own.oldest().filter(|(at, _)| now - *at >= retention) {
                own.remove(id);
            }
            !own.by_age.is_empty()
        });
    }

    /// The tenant that holds the most loses its oldest, so a busy one can't push out the others'.
    fn shrink_to(&mut self, most: usize) {
        while self.0.values().map(|own| own.bytes).sum::<usize>() > most
            && let Some(largest) = self.0.values_mut().max_by_key(|own| own.bytes)
            && let Some((_, id)) = largest.oldest()
        {
            largest.remove(id);
        }
    }
}

impl Responses {
    fn oldest(&self) -> Option<(Instant, Uuid)> {
        self.by_age.keys().next().copied()
    }

    fn remove(&mut self, id: Uuid) -> Option<Arc<Stored>> {
        let stored = self.by_age.remove(&(self.stored_at.remove(&id)?, id))?;
        self.bytes -= stored.bytes;
        Some(stored)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOST: usize = 100;

    /// Response `number` is stored that many seconds after `start`.
    fn insert(all: &mut Tenants, start: Instant, tenant: &str, number: u64, bytes: usize) -> bool {
        let stored = Stored::new("x".repeat(bytes), Vec::new(), Vec::new());
        let (id, now) = (
            Uuid::from_u128(number.into()),
            start + Duration::from_secs(number),
        );
        all.insert(&tenant.into(), id, stored, now, MOST)
    }

    fn kept(all: &Tenants, tenant: &str) -> Vec<u128> {
        let is_kept = |&number: &u128| all.get(tenant, Uuid::from_u128(number)).is_some();
        (0..20).filter(is_kept).collect()
    }

    #[test]
    fn a_full_store_takes_the_oldest_of_the_tenant_that_holds_the_most() {
        let (mut all, start) = (Tenants::default(), Instant::now());
        assert!(insert(&mut all, start, "quiet", 0, 30));
        for number in 1..10 {
            assert!(insert(&mut all, start, "busy", number, 20));
        }
        assert!(!insert(&mut all, start, "busy", 10, MOST + 1));
        assert_eq!(
            (kept(&all, "quiet"), kept(&all, "busy")),
            (vec![0], vec![7, 8, 9])
        );
        assert!(!insert(&mut all, start, "busy", 11, 90));
        assert_eq!(kept(&all, "quiet"), [0]);
    }

    #[test]
    fn a_response_expires_at_its_retention_and_frees_its_room() {
        let (mut all, start) = (Tenants::default(), Instant::now());
        assert!(insert(&mut all, start, "one", 0, 50) && insert(&mut all, start, "one", 1, 50));
        let retention = Duration::from_secs(5);
        all.expire(start + retention, retention);
        assert_eq!(kept(&all, "one"), [1]);
        assert!(insert(&mut all, start, "one", 6, 50));
        assert_eq!(kept(&all, "one"), [1, 6]);
    }
}
