//! The time that a report covers, in whole minutes.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};

use crate::schema::MS_A_MINUTE;

/// About 2,000 years.
const FAR: i64 = 1 << 30;
/// Once separators are dashes.
const DAYS: [&str; 7] = [
    "%Y-%m-%d", "%Y-%b-%d", "%Y-%B-%d", "%d-%b-%Y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y",
];
const MONTHS: [&str; 6] = ["%Y-%m", "%Y-%b", "%Y-%B", "%m-%Y", "%b-%Y", "%B-%Y"];
/// Once spaces are gone.
const TIMES: [&str; 5] = ["%H:%M", "%H:%M:%S", "%I%p", "%I:%M%p", "%I:%M:%S%p"];

#[derive(Clone, Debug)]
pub struct Period {
    pub zone: TimeZone,
    pub(crate) from: Option<i64>,
    /// Left out.
    pub(crate) to: Option<i64>,
}

impl Period {
    /// A time with no offset is in `zone`.
    pub fn new(from: Option<&str>, to: Option<&str>, zone: &str) -> Result<Self> {
        let zone = match zone.trim() {
            local if local.eq_ignore_ascii_case("local") => TimeZone::try_system(),
            name => TimeZone::get(name),
        }
        .ok()
        .with_context(|| {
            format!("--time-zone must be UTC, local or a name such as Europe/Paris, not {zone:.60}")
        })?;
        let read = |flag, text: Option<&str>| {
            text.map(|text| {
                minute(text.trim(), &zone).with_context(|| format!("{flag} {text:.60}"))
            })
            .transpose()
        };
        let period = Self {
            from: read("--from", from)?,
            to: read("--to", to)?,
            zone,
        };
        ensure!(
            !period.minutes().is_empty(),
            "--to must be later than --from; the period stops just before --to"
        );
        Ok(period)
    }

    pub(crate) fn minutes(&self) -> Range<i64> {
        self.from.unwrap_or(-FAR)..self.to.unwrap_or(FAR)
    }

    pub(crate) fn ms(&self) -> Range<i64> {
        self.minutes().start * MS_A_MINUTE..self.minutes().end * MS_A_MINUTE
    }

    pub(crate) fn zoned(&self, minute: i64) -> Result<Zoned> {
        Ok(Timestamp::from_second(minute * 60)?.to_zoned(self.zone.clone()))
    }
}

fn minute(text: &str, zone: &TimeZone) -> Result<i64> {
    let time = match text.parse::<Timestamp>() {
        Ok(time) => time,
        Err(_) => {
            let text = text.to_uppercase();
            let in_utc = ["UTC", "GMT", "Z"]
                .iter()
                .find_map(|utc| text.strip_suffix(utc));
            let civil = civil(in_utc.unwrap_or(&text).trim())?;
            let zone = in_utc.map_or(zone.clone(), |_| TimeZone::UTC);
            let time = zone.to_ambiguous_timestamp(civil);
            // A day always has a start, even where clocks skip its midnight.
            let time = if civil.time() == Default::default() {
                time.compatible()
            } else {
                time.unambiguous()
            };
            time.ok().context(
                "the clocks change then, so add its offset, as in 2026-10-25T02:30+02:00",
            )?
        }
    };
    ensure!(
        time.as_millisecond() % MS_A_MINUTE == 0,
        "the ledger keeps time by the minute, so leave out the seconds"
    );
    Ok(time.as_second() / 60)
}

/// `text` is in upper case.
fn civil(text: &str) -> Result<DateTime> {
    // The parser would skip a zone in brackets.
    ensure!(!text.contains('['), "give the zone with --time-zone");
    if let Ok(civil) = text.replace('/', "-").parse() {
        return Ok(civil);
    }
    let timed = text.match_indices([' ', 'T']).find_map(|(at, _)| {
        let time = text[at + 1..].replace(' ', "");
        let time = TIMES
            .iter()
            .find_map(|format| Time::strptime(format, &time).ok())?;
        Some((&text[..at], time))
    });
    let (date, time) = timed.unwrap_or((text, Time::midnight()));
    Ok(day(date)?.to_datetime(time))
}

fn day(text: &str) -> Result<Date> {
    let parts: Vec<_> = text
        .split([' ', '/', '.', ',', '-'])
        .filter(|part| !part.is_empty())
        .map(|part| {
            let number = ["ST", "ND", "RD", "TH"]
                .iter()
                .find_map(|th| part.strip_suffix(th));
            number
                .filter(|number| number.parse::<u8>().is_ok())
                .unwrap_or(part)
        })
        .collect();
    let has_year = parts
        .iter()
        .any(|part| part.len() == 4 && part.bytes().all(|byte| byte.is_ascii_digit()));
    let read = |format: &str, text: &str| {
        Date::strptime(format, text)
            .ok()
            .filter(|day| has_year && day.year() > 1900)
    };
    let dashed = parts.join("-");
    let day = DAYS
        .iter()
        .find_map(|format| read(format, &dashed))
        .or_else(|| {
            let first = format!("{dashed}-1");
            (MONTHS.iter()).find_map(|format| read(&format!("{format}-%d"), &first))
        });
    match (day, read("%d-%m-%Y", &dashed), read("%m-%d-%Y", &dashed)) {
        (None, Some(one), Some(other)) if one != other => {
            bail!("it could be {one} or {other}; write it that way")
        }
        (day, one, other) => day
            .or(one)
            .or(other)
            .context(
                "that is no day or time in the calendar; write it as 2026-12, 2026-12-01 or 2026-12-01T09:30",
            ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn from(text: &str) -> Result<i64> {
        Ok(Period::new(Some(text), None, "europe/paris")?
            .minutes()
            .start)
    }

    #[test]
    fn a_day_means_the_same_however_it_is_typed() {
        let midnight = from("2026-11-30T23:00Z").unwrap();
        for text in [
            "2026-12",
            "2026-12-01",
            " 2026/12/1",
            "1 dec 2026",
            "December 1, 2026",
            "Dec 2026",
            "DECEMBER 2026",
            "12/2026",
            "2026-Dec-01",
            "December 1st, 2026, 12:00 am",
            "1 Dec 2026 0:00",
            "2026-12-1t0:00",
            "30.11.2026 11pm UTC",
            "2026-11-30 23:00 utc",
            "2026-12-01 00:00",
            "2026-12-01T00:00:00+01:00",
        ] {
            assert_eq!(from(text).unwrap(), midnight, "{text}");
        }
        assert_eq!(from("25.12.2026").unwrap(), from("12/25/2026").unwrap());
    }

    #[test]
    fn what_is_ambiguous_is_named() {
        for (text, words) in [
            ("01/12/2026", "could be 2026-12-01 or 2026-01-12"),
            ("2026-10-25T02:30", "clocks change"),
            ("2026-12-01T10:00:30", "by the minute"),
            ("1/12/26", "write it as"),
            ("Dec 26", "write it as"),
            ("2026-11-31", "no day or time in the calendar"),
            ("2026-12-01 25:00", "no day or time in the calendar"),
            ("2026-12-01 09:00 EST", "write it as"),
            ("2026-12-01T09:00[Asia/Tokyo]", "--time-zone"),
        ] {
            let error = format!("{:#}", from(text).unwrap_err());
            assert!(error.contains(words), "{error}");
        }
    }
}
