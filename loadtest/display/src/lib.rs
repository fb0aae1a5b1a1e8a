//! How figures are shown: in a terminal, a spreadsheet or a browser. Users' text stays text in each.

mod chart;
mod page;
mod text;

pub use chart::{Chart, Drawing, roofline};
pub use page::{Bar, Bars, Page, render};
pub use text::{Table, WHOLE_BILL, count, inert, number, percent, plain, scaled, usd};
