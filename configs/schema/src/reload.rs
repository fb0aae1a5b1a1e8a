//! Reads the config file again when it changes, but not in the middle of a save.
//!
//! A file that was cut short may still be a valid config, with fewer tenants or no prices.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::{Stream, StreamExt, stream};

use crate::Config;

const POLL: Duration = Duration::from_millis(500);
/// For how many polls a file must hold still if it may have been cut short. Any other needs one.
const POLLS_IF_CUT: u32 = 10;

/// What `read` gives after each SIGHUP and each change of the file, or why the old config should stay.
pub fn configs(
    path: Option<PathBuf>,
    read: impl Fn() -> Result<Config>,
) -> Result<impl Stream<Item = Result<Config>>> {
    // A pipe can be read only once, and would then look like a config with no tenants.
    let is_pipe = path.as_deref().is_some_and(|path| !path.is_file());
    let path = path.filter(|_| !is_pipe);
    // By content, which also catches a symbolic link that was swapped, as Kubernetes does.
    let text = move || path.as_deref().and_then(|path| crate::text(path).ok());
    let mut watch = Watch::new(text());
    let hang_ups = hang_ups()?.filter(move |()| {
        if is_pipe {
            tracing::warn!("the config is not a regular file, so it can't be read again");
        }
        std::future::ready(!is_pipe)
    });
    let polls = stream::repeat(()).then(|()| tokio::time::sleep(POLL));
    let asked = stream::select(polls.map(|()| false).boxed(), hang_ups.map(|()| true));
    Ok(asked.filter_map(move |is_asked| std::future::ready(watch.look(is_asked, &text, &read))))
}

/// A text is `None` if the file can't be read.
struct Watch {
    in_use: String,
    /// The last that was taken or refused.
    judged: Option<String>,
    seen: Option<String>,
    /// Since `seen` changed.
    polls: u32,
}

impl Watch {
    fn new(text: Option<String>) -> Self {
        Self {
            in_use: text.clone().unwrap_or_default(),
            judged: text.clone(),
            seen: text,
            polls: 0,
        }
    }

    fn look<T>(
        &mut self,
        is_asked: bool,
        text: impl Fn() -> Option<String>,
        read: impl Fn() -> Result<T>,
    ) -> Option<Result<T>> {
        let before = std::mem::replace(&mut self.seen, text());
        self.polls = match self.seen == before {
            true => self.polls.saturating_add(1),
            false => 0,
        };
        if !is_asked && (self.polls == 0 || self.seen == self.judged) {
            return None;
        }
        let new = self.seen.clone().unwrap_or_default();
        let (lost, result) = (lost_end(&self.in_use, &new), read());
        let result = result.and_then(|config| {
            ensure!(
                !new.trim().is_empty() || self.in_use.trim().is_empty(),
                "the file is empty, as in the middle of a save; restart brim if that is meant"
            );
            ensure!(
                is_asked || !lost.iter().any(|line| is_price(line)),
                "the file stops short of prices that it had, as in the middle of a save; send SIGHUP if that is meant"
            );
            Ok(config)
        });
        let stops_in_mid_line = self.in_use.ends_with('\n') && !new.ends_with('\n');
        let may_be_cut = result.is_ok() && (stops_in_mid_line || !lost.is_empty());
        // A save may also have begun since the text was judged.
        if (may_be_cut && !is_asked && self.polls < POLLS_IF_CUT) || text() != self.seen {
            return None;
        }
        self.judged = self.seen.clone();
        if result.is_ok() {
            self.in_use = new;
        }
        Some(result)
    }
}

/// If `new` stops where `old` went on: the later settings that it lacks, each as `section.line`.
fn lost_end(old: &str, new: &str) -> Vec<String> {
    let lines = |text| str::lines(text).map(|line| line.trim_start_matches('\u{feff}').trim());
    let key = |line: &str| line.split('=').next().map(|key| key.trim().to_owned());
    let last = lines(new)
        .rfind(|line| !line.is_empty())
        .unwrap_or_default();
    let old: Vec<_> = lines(old).collect();
    let is_part = |line: &&str| !new.ends_with('\n') && line.starts_with(last);
    let first_lost = (old.iter().rposition(|line| *line == last).map(|at| at + 1))
        .or_else(|| old.iter().position(is_part))
        .or_else(|| Some(1 + old.iter().rposition(|line| key(line) == key(last))?));
    let (mut section, mut lost) = (String::new(), Vec::new());
    for (index, line) in old.iter().enumerate() {
        if let Some((name, _)) = line.strip_prefix('[').and_then(|line| line.split_once(']')) {
            section = format!("{}.", name.trim());
        } else if first_lost.is_some_and(|first| index >= first)
            && !line.starts_with('#')
            && line.contains('=')
            && !lines(new).any(|kept| kept == *line)
        {
            lost.push(format!("{section}{line}"));
        }
    }
    lost
}

fn is_price(line: &str) -> bool {
    let line = line.strip_prefix("models.").unwrap_or(line);
    ["cost", "rates", "usd_per_hour"]
        .iter()
        .any(|start| line.starts_with(start))
}

#[cfg(unix)]
fn hang_ups() -> Result<impl Stream<Item = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut signals = signal(SignalKind::hangup())?;
    Ok(stream::poll_fn(move |context| signals.poll_recv(context)))
}

#[cfg(not(unix))]
fn hang_ups() -> Result<impl Stream<Item = ()>> {
    Ok(stream::pending())
}

#[cfg(test)]
mod tests {
    use super::*;

    const COST: &str = "# Prices\n[cost]\nusd_per_hour = 1.25\n\n";
    const RATES: &str = "[rates]\nprompt = 0.15\n# A million\noutput = 0.65\n";
    const TENANT: &str = "[[tenants]]\nname = 'a'\nmax_usd_per_day = 100\n";

    /// After how many polls the change is judged, and whether it is taken.
    fn judged(old: &str, new: &str, is_asked: bool) -> (usize, bool) {
        let mut watch = Watch::new(Some(old.into()));
        let read = || crate::file::parse::<Config>(new);
        let mut looks = (0..100).filter_map(|polls| {
            let result = watch.look(is_asked && polls == 0, || Some(new.into()), read)?;
            Some((polls, result.is_ok()))
        });
        let first = looks.next().unwrap();
        assert_eq!(looks.next(), None);
        first
    }

    #[test]
    fn a_file_cut_at_any_byte_keeps_its_prices() {
        for ending in ["\n", "\r\n"] {
            let whole = format!("{COST}{RATES}").replace('\n', ending);
            for end in 0..whole.trim_end().len() {
                assert!(!judged(&whole, &whole[..end], false).1, "{}", &whole[..end]);
            }
        }
        let edited = format!("{COST}[rates]\nprompt = 0.25\n");
        assert!(!judged(&format!("{COST}{RATES}"), &edited, false).1);
    }

    #[test]
    fn prices_can_be_changed_and_taken_away_on_purpose() {
        let (whole, ends_later) = (format!("{COST}{RATES}"), format!("{COST}{RATES}{TENANT}"));
        for (old, new) in [
            (&whole, whole.replace("0.65", "0.6")),
            (&whole, whole.replace("1.25", "2")),
            (&whole, format!("{RATES}{COST}")),
            (&whole, format!("{COST}# No rates\n")),
            (&whole, RATES.into()),
            (&ends_later, format!("{COST}{TENANT}")),
            (&COST.into(), "[cost]\ncapital_usd = 900\n".into()),
        ] {
            assert_eq!(judged(old, &new, false), (1, true), "{new}");
        }
        assert_eq!(judged(&whole, COST, true), (0, true));
        assert_eq!(judged(&whole, " \n", true), (0, false));
    }

    #[test]
    fn a_file_that_lost_another_end_must_hold_still_for_longer() {
        let whole = format!("{COST}{TENANT}");
        for new in [COST, whole.trim_end_matches("0\n")] {
            assert_eq!(judged(&whole, new, false), (POLLS_IF_CUT as usize, true));
        }
    }
}
