//! Finds what a schema's `$ref` points to. Nothing is fetched.

use std::cell::OnceCell;
use std::collections::HashMap;

use percent_encoding::percent_decode_str;
use serde_json::Value;

pub struct References<'a> {
    pub root: &'a Value,
    /// Schemas by their `$anchor`, or by the last part of their `$id`.
    named: OnceCell<HashMap<&'a str, &'a Value>>,
}

impl<'a> References<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self {
            root,
            named: OnceCell::new(),
        }
    }

    /// `scope` is the nearest schema around the reference that has an `$id`, or else the root.
    /// Gives the schema and its own scope.
    pub fn find(&self, reference: &str, scope: &'a Value) -> Option<(&'a Value, &'a Value)> {
        let (address, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let fragment = percent_decode_str(fragment).decode_utf8_lossy();
        let scopes = match address {
            // Generators that nest one schema in another leave its pointers as they were.
            "" => [scope, self.root],
            _ => [self.by_name(last_part(address))?; 2],
        };
        match fragment.chars().next() {
            None | Some('/') => {
                (scopes.into_iter()).find_map(|scope| Some((scope.pointer(&fragment)?, scope)))
            }
            Some(_) => Some((self.by_name(&fragment)?, scopes[0])),
        }
    }

    fn by_name(&self, name: &str) -> Option<&'a Value> {
        let named = self.named.get_or_init(|| {
            let (mut named, mut unread) = (HashMap::new(), vec![self.root]);
            while let Some(value) = unread.pop() {
                for key in ["$id", "id", "$anchor"] {
                    if let Some(name) = value[key].as_str() {
                        named.entry(last_part(name)).or_insert(value);
                    }
                }
                unread.extend(value.as_array().into_iter().flatten());
                unread.extend(value.as_object().into_iter().flat_map(|map| map.values()));
            }
            named
        });
        named.get(name).copied()
    }
}

fn last_part(address: &str) -> &str {
    let mut parts = address.rsplit(['/', '#']);
    parts.find(|part| !part.is_empty()).unwrap_or_default()
}
