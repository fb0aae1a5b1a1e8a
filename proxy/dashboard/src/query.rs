//! What the page's address asks for, and links that change one part of it.

use brim_ledger::{Filter, Span};
use url::form_urlencoded::{Serializer, parse};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Period {
    pub key: &'static str,
    pub label: &'static str,
    pub in_words: &'static str,
    /// `None` for what the server has in memory.
    pub span: Option<Span>,
    /// The label of a chart's time axis, and its unit in seconds.
    pub axis: (&'static str, f64),
}

pub const PERIODS: [Period; 4] = [
    Period {
        key: "now",
        label: "5 minutes",
        in_words: "the last 5 minutes",
        span: None,
        axis: ("minutes ago", 60.0),
    },
    Period {
        key: "hour",
        label: "Hour",
        in_words: "the last hour",
        span: Some(Span::Hour),
        axis: ("minutes ago", 60.0),
    },
    Period {
        key: "day",
        label: "Day",
        in_words: "the last 24 hours",
        span: Some(Span::Day),
        axis: ("hours ago", 3600.0),
    },
    Period {
        key: "month",
        label: "Month",
        in_words: "the last 30 days",
        span: Some(Span::Month),
        axis: ("days ago", 86_400.0),
    },
];

#[derive(Clone, Debug, Default)]
pub struct Query {
    /// With none, it is the shortest that has a request.
    pub(crate) period: Option<Period>,
    /// Why the one that was asked for is none of them.
    pub(crate) problem: Option<String>,
    pub(crate) filter: Filter,
    /// The id of a response or of a batch job.
    pub find: Option<String>,
}

impl Query {
    pub fn parse(query: &str) -> Self {
        let value = |name: &str| {
            let (_, value) = parse(query.as_bytes()).find(|(key, _)| key == name)?;
            (!value.is_empty()).then(|| value.into_owned())
        };
        let asked = value("period");
        let named = |key: &String| {
            PERIODS
                .into_iter()
                .find(|one| one.key.eq_ignore_ascii_case(key.trim()))
        };
        let period = asked.as_ref().and_then(named);
        let problem = (asked.filter(|_| period.is_none()))
            .map(|key| format!("The period must be now, hour, day or month, not {key:.40}."));
        // An id is often copied out of JSON.
        let bare = |id: String| id.trim_matches([' ', '\t', '"', '\'', ',']).to_owned();
        Self {
            period,
            problem,
            filter: Filter {
                model: value("model"),
                tenant: value("tenant"),
            },
            find: value("find").map(bare).filter(|id| !id.is_empty()),
        }
    }

    /// To the same view, with one change.
    pub(crate) fn link(&self, change: impl FnOnce(&mut Self)) -> String {
        let mut query = Self {
            find: None,
            ..self.clone()
        };
        change(&mut query);
        let pairs = [
            ("period", query.period.map(|period| period.key)),
            ("model", query.filter.model.as_deref()),
            ("tenant", query.filter.tenant.as_deref()),
            ("find", query.find.as_deref()),
        ];
        let given = pairs
            .into_iter()
            .filter_map(|(key, value)| Some((key, value?)));
        format!(
            "?{}",
            Serializer::new(String::new()).extend_pairs(given).finish()
        )
    }
}
