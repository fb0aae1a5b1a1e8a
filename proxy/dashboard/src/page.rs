//! Puts the page together.

use anyhow::Result;
use base64::prelude::*;
use brim_accounting::Accounting;
use brim_display::{Bars, Drawing, Table, render};
use brim_jobs::Job;
use brim_ledger::Filter;
use brim_meter::TimeSource;
use jiff::Timestamp;
use serde::Serialize;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::answer::{Answer, Figure, time};
use crate::failures::{Banner, banners};
use crate::query::{PERIODS, Query};
use crate::view::View;
use crate::{advice, charts, cost, detail, lookup, tables, targets};

const SCRIPT: &str = include_str!("refresh.js");

pub struct Request {
    pub query: Query,
    /// The response that the query's `find` names, if it is such an id.
    pub response_id: Option<Uuid>,
    /// The job that it names, and the latest jobs.
    pub found_job: Option<Job>,
    pub jobs: Vec<Job>,
    /// Where the API is, as seen from the server's own machine.
    pub api_url: String,
    pub has_tenants: bool,
    /// Whether only the operator can reach the page.
    pub is_private: bool,
}

/// What every page has.
#[derive(Serialize)]
struct Frame {
    title: String,
    style: &'static str,
    script: &'static str,
    script_hash: String,
    /// Why it asks for a key.
    sign_in: Option<&'static str>,
    page: Option<Page>,
}

#[derive(Default, Serialize)]
struct Page {
    refresh_seconds: u32,
    /// Each period's label and link, and whether it is shown.
    periods: Vec<(&'static str, String, bool)>,
    /// Each filter's key, its choices, and the one chosen.
    filters: Vec<(&'static str, Vec<String>, Option<String>)>,
    /// What a form must keep of the address.
    period_key: Option<&'static str>,
    period: &'static str,
    /// How much of it a server ran for.
    recorded: String,
    is_fallback: bool,
    banners: Vec<Banner>,
    /// Commands to try, on a server that has no traffic to show.
    first_steps: Option<[String; 2]>,
    answers: Vec<Answer>,
    setting: Vec<String>,
    totals: Vec<Figure>,
    charts: Vec<Drawing>,
    tables: Vec<Table>,
    can_find: bool,
    found: Option<Table>,
    not_found: Option<String>,
    /// Where the page is with nothing looked up.
    without_find: String,
    figures: Vec<Figure>,
    panels: Vec<Bars>,
    roofline: Option<Drawing>,
    /// The command that gives the same totals.
    report: Option<String>,
}

fn framed(title: String, sign_in: Option<&'static str>, page: Option<Page>) -> Result<String> {
    let frame = Frame {
        title,
        style: include_str!("dashboard.css"),
        script: SCRIPT,
        script_hash: BASE64_STANDARD.encode(Sha256::digest(SCRIPT)),
        sign_in,
        page,
    };
    render(include_str!("dashboard.html"), &frame)
}

/// A page that asks for the admin key, and says nothing of the server.
pub fn sign_in(why: &'static str) -> Result<String> {
    framed("brim".into(), Some(why), None)
}

/// It may wait for the disk.
pub fn dashboard(accounting: &Accounting, request: Request) -> Result<String> {
    let view = View::new(accounting, request.query.clone());
    // Otherwise one tenant could see another's requests.
    let can_find = request.is_private || !request.has_tenants;
    let (query, period) = (&view.query, view.period);
    let link = |to| query.link(|query| query.period = Some(to));
    let mut page = Page {
        refresh_seconds: if period.span.is_some() { 5 } else { 2 },
        periods: Vec::from_iter(PERIODS.map(|one| (one.label, link(one), one == period))),
        filters: filters(&view),
        period_key: query.period.map(|period| period.key),
        period: period.in_words,
        recorded: time(1e3 * view.recorded_seconds()),
        is_fallback: query.period.is_none() && period.span.is_some(),
        banners: banners(&view, can_find),
        setting: setting(&view),
        can_find,
        without_find: query.link(|_| ()),
        ..Page::default()
    };
    if view.has_traffic() {
        page.answers = answers(&view);
        page.totals = tables::totals(&view);
        page.charts = charts::history(&view)?;
        page.tables.extend(
            [tables::tenants(&view)]
                .into_iter()
                .chain(tables::models(&view)),
        );
        page.report = report_command(&view);
    } else if view.share_that_is_down().is_some() {
        page.answers = vec![advice::answer(&view)];
    } else if query.filter == Filter::default() {
        page.first_steps = Some(first_steps(&view, &request));
    }
    if view.has_traffic() && view.tenant().is_none() {
        page.figures = detail::figures(&view);
        page.panels = detail::panels(&view);
        page.roofline = detail::roofline(&view)?;
    }
    page.tables.push(tables::budgets(&view));
    if can_find {
        let theirs = |job: &&Job| view.tenant().is_none_or(|name| name == job.tenant);
        let jobs = Vec::from_iter(request.jobs.iter().filter(theirs).cloned());
        page.tables
            .push(tables::jobs(&view.priced("Batch jobs"), &jobs));
        let has_links = request.is_private && accounting.ledger().is_some();
        page.tables.push(tables::receipts(&view, has_links));
    }
    if let Some(id) = query.find.as_ref().filter(|_| can_find) {
        match request.found_job {
            Some(job) => page.found = Some(tables::jobs(&view.priced("Batch job"), &[job])),
            None if id.starts_with("batch_") => {
                page.not_found = Some("There is no such batch job.".into())
            }
            None => match lookup::receipt(accounting, request.response_id) {
                Ok(table) => page.found = Some(table),
                Err(error) => page.not_found = Some(format!("{error:#}")),
            },
        }
    }
    let models = view.list(|model| &model.deployment.model);
    framed(
        format!("brim: {}", query.filter.model.as_ref().unwrap_or(&models)),
        None,
        Some(page),
    )
}

/// Missed targets matter more than money, so then they come first.
fn answers(view: &View) -> Vec<Answer> {
    let mut answers = vec![
        cost::answer(view),
        targets::answer(view),
        advice::answer(view),
    ];
    if targets::shortfall(view).is_some() {
        answers.rotate_left(1);
    }
    answers
}

fn filters(view: &View) -> Vec<(&'static str, Vec<String>, Option<String>)> {
    let (history, filter) = (&view.history, &view.query.filter);
    let both = [
        ("model", &history.models, &filter.model),
        ("tenant", &history.tenants, &filter.tenant),
    ];
    let offered = both
        .into_iter()
        .filter(|(_, names, chosen)| names.len() > 1 || chosen.is_some());
    offered
        .map(|(key, names, chosen)| {
            let unseen = chosen.iter().filter(|name| !names.contains_key(*name));
            (
                key,
                names.keys().chain(unseen).cloned().collect(),
                chosen.clone(),
            )
        })
        .collect()
}

fn setting(view: &View) -> Vec<String> {
    let mut lines = Vec::new();
    if view.models().next().is_some() {
        lines.push(format!(
            "Now {} running and {} waiting, with the {} policy.",
            view.models()
                .map(|model| model.scheduler.running)
                .sum::<usize>(),
            view.models()
                .map(|model| model.scheduler.waiting)
                .sum::<usize>(),
            view.list(|model| model.terms.policy),
        ));
    }
    for deployment in view.models().map(|model| &model.deployment) {
        let sentence = match &deployment.runs_on {
            Some((sentence, false)) => sentence.clone(),
            _ => format!("It runs on {}.", deployment.device),
        };
        if !lines.contains(&sentence) {
            lines.push(sentence);
        }
    }
    if view.whole().time.time_source() == TimeSource::Estimated {
        lines.push("Behind an upstream, each request's share of the time is an estimate.".into());
    }
    lines
}

/// They hold no name, since a name could be anything to a shell.
fn first_steps(view: &View, request: &Request) -> [String; 2] {
    let pooling = view
        .status
        .models
        .first()
        .and_then(|model| model.deployment.shape.pooling);
    let (route, body) = match pooling.map(|pooling| pooling.has_classifier) {
        // Not every model has a chat template.
        None => (
            "completions",
            r#"{"prompt": "Once upon a time", "max_tokens": 32}"#,
        ),
        Some(false) => ("embeddings", r#"{"input": "Hello"}"#),
        Some(true) => ("rerank", r#"{"query": "Hello", "documents": ["Hi"]}"#),
    };
    let (url, [header, flag]) = match request.has_tenants {
        true => (
            &request.api_url,
            [
                r#" -H "Authorization: Bearer $KEY""#,
                r#" --api-key "$KEY""#,
            ],
        ),
        false => (&request.api_url, ["", ""]),
    };
    let load = pooling
        .is_none()
        .then(|| format!("brim load --url {url}{flag} --clients 8 --seconds 30"));
    [
        format!("curl {url}/v1/{route}{header} -H 'Content-Type: application/json' -d '{body}'"),
        load.unwrap_or_default(),
    ]
}

fn report_command(view: &View) -> Option<String> {
    view.period.span?;
    let from = Timestamp::from_millisecond(view.history.start_ms).ok()?;
    Some(format!(
        "brim report --by tenant,model --from {}",
        from.strftime("%Y-%m-%dT%H:%MZ")
    ))
}
