//! How figures are shown: in a terminal, a spreadsheet or a browser. Users' text stays text in each.

mod chart;
mod page;
mod text;

pub use chart::{Chart, colour, roofline};
pub use page::{Bar, Bars, Drawing, Page};
pub use text::{Table, inert, number, percent, plain, scaled, usd};
