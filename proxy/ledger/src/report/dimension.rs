//! What a report can be grouped by.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::Result;

use crate::period::Period;
use crate::stored_run::StoredRun;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dimension {
    Tenant,
    Class,
    User,
    /// One tag's value, or all of a request's tags together.
    Tag(Option<String>),
    Model,
    /// The commit of the model's files.
    Revision,
    Replica,
    Day,
    Hour,
}

const NAMED: [(&str, Dimension); 9] = [
    ("tenant", Dimension::Tenant),
    ("model", Dimension::Model),
    ("class", Dimension::Class),
    ("user", Dimension::User),
    ("tag", Dimension::Tag(None)),
    ("revision", Dimension::Revision),
    ("replica", Dimension::Replica),
    ("day", Dimension::Day),
    ("hour", Dimension::Hour),
];

impl FromStr for Dimension {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, key) = text
            .trim()
            .split_once(':')
            .map_or((text.trim(), None), |(name, key)| (name, Some(key)));
        let singular = name.trim().to_lowercase().replace("classes", "class");
        let named = NAMED
            .into_iter()
            .find(|(known, _)| singular == *known || singular == format!("{known}s"));
        match (named, key) {
            (Some((_, Self::Tag(_))), key) => Ok(Self::Tag(key.map(|key| key.trim().into()))),
            (Some((_, dimension)), None) => Ok(dimension),
            _ => Err(format!(
                "must be among {} and tag:KEY, not {text}",
                NAMED.map(|(name, _)| name).join(", ")
            )),
        }
    }
}

impl Dimension {
    pub fn name(&self) -> String {
        match self {
            Self::Tag(Some(key)) => format!("tag:{key}"),
            _ => NAMED
                .iter()
                .filter(|(_, dimension)| dimension == self)
                .map(|(name, _)| *name)
                .collect(),
        }
    }

    pub(crate) fn is_detail(&self) -> bool {
        matches!(self, Self::User | Self::Tag(_))
    }

    /// `labels` are the tenant, class, user and tags, and empty for time that no request used.
    /// A day or an hour is left empty, for [`Slot::name`].
    pub(crate) fn value<'a>(
        &self,
        run: &'a StoredRun,
        labels: [&'a str; 4],
    ) -> Result<Cow<'a, str>> {
        let [tenant, class, user, tags] = labels;
        Ok(Cow::Borrowed(match self {
            Self::Tenant => tenant,
            Self::Class => class,
            Self::User => user,
            Self::Tag(Some(key)) if !tags.is_empty() => {
                // Borrowing is quicker, but works only where nothing is escaped.
                if let Ok(mut tags) = serde_json::from_str::<BTreeMap<&str, &str>>(tags) {
                    return Ok(tags.remove(key.as_str()).unwrap_or_default().into());
                }
                return Ok(serde_json::from_str::<BTreeMap<String, String>>(tags)?
                    .remove(key)
                    .unwrap_or_default()
                    .into());
            }
            Self::Tag(_) => tags,
            Self::Model => &run.model,
            Self::Revision => run.revision.as_deref().unwrap_or_default(),
            Self::Replica => &run.replica,
            Self::Day | Self::Hour => "",
        }))
    }
}

/// The day or hour that a line covers; all time, if the report is by neither.
#[derive(Clone, Debug, Default)]
pub struct Slot {
    pub minutes: std::ops::Range<i64>,
    day: Arc<str>,
    /// With its offset, since one hour comes twice when clocks go back.
    hour: Arc<str>,
}

impl Slot {
    pub fn name(&self, dimension: &Dimension) -> Option<&Arc<str>> {
        match dimension {
            Dimension::Day => Some(&self.day),
            Dimension::Hour => Some(&self.hour),
            _ => None,
        }
    }

    pub fn around(minute: i64, by: &[Dimension], period: &Period) -> Result<Self> {
        let time = period.zoned(minute)?;
        let minute_of = |time: jiff::Zoned| time.timestamp().as_second() / 60;
        let hour = minute - i64::from(time.minute());
        let minutes = if by.contains(&Dimension::Hour) {
            hour..hour + 60
        } else if by.contains(&Dimension::Day) {
            minute_of(time.start_of_day()?)
                ..minute_of(time.date().tomorrow()?.to_zoned(period.zone.clone())?)
        } else {
            period.minutes()
        };
        Ok(Self {
            minutes,
            day: time.date().to_string().into(),
            hour: time.strftime("%Y-%m-%dT%H:00%:z").to_string().into(),
        })
    }
}
