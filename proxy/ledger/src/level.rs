//! The ways in which requests are summed. Each report and each history reads the coarsest that will do.

use crate::entry::Labels;

/// The file holds their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Quarter,
    /// With users and tags.
    DetailedQuarter,
    DetailedDay,
    DetailedBlock,
    TaggedQuarter,
    Minute,
    Block,
}

impl Level {
    pub const ALL: [Self; 7] = [
        Self::Quarter,
        Self::DetailedQuarter,
        Self::DetailedDay,
        Self::DetailedBlock,
        Self::TaggedQuarter,
        Self::Minute,
        Self::Block,
    ];
    /// The coarsest first.
    pub const DETAILED: [Self; 3] = [
        Self::DetailedDay,
        Self::DetailedBlock,
        Self::DetailedQuarter,
    ];
    /// For an hour, a day and a month. Each has outcomes too.
    pub const OF_HISTORY: [Self; 3] = [Self::Minute, Self::Quarter, Self::Block];

    /// Every time zone's hours begin on a quarter hour.
    pub fn minutes(self) -> i64 {
        match self {
            Self::Minute => 1,
            Self::Quarter | Self::DetailedQuarter | Self::TaggedQuarter => 15,
            Self::Block | Self::DetailedBlock => 4 * 60,
            Self::DetailedDay => 24 * 60,
        }
    }

    /// How long what only a history reads is kept.
    pub fn history_minutes(self) -> Option<i64> {
        match self {
            Self::Minute => Some(2 * 60),
            Self::Quarter => Some(48 * 60),
            _ => None,
        }
    }

    /// The table of device time that fits within its periods.
    pub fn intervals_table(self) -> &'static str {
        match self {
            Self::Block => "interval_blocks",
            _ => "intervals",
        }
    }

    /// The first format that has it.
    pub fn format(self) -> usize {
        if self <= Self::DetailedDay { 1 } else { 4 }
    }

    pub fn start_of(self, minute: i64) -> i64 {
        minute - minute.rem_euclid(self.minutes())
    }

    pub fn nearest_start(self, minute: i64) -> i64 {
        self.start_of(minute + self.minutes() / 2)
    }

    /// The part of them that it keeps.
    pub fn labels(self, labels: &Labels) -> Labels {
        match self {
            Self::Quarter | Self::Minute | Self::Block => labels.without_detail(),
            Self::TaggedQuarter => labels.without_user(),
            _ => labels.clone(),
        }
    }
}
