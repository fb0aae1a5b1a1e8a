//! Books each request once, enforces quotas, and keeps the metrics and the last minutes' history.
//!
//! Each model has [`Books`] on each device that it runs on, and amounts enter them in two ways. Each
//! request has a [`RequestTracker`], which books it when it ends. Each device has [`DeviceBooks`], which
//! bill its time once, and send it down a channel with no lock.

mod account;
mod accounting;
mod books;
mod device_books;
mod labels;
mod metrics;
mod operation;
mod outcome;
mod pending;
mod quota;
mod recent;
mod reports;
mod reservation;
mod settings;
mod stats;
mod status;
mod traces;
mod tracker;

pub use account::{Account, Quota, ServiceTier};
pub use accounting::Accounting;
pub use books::Books;
pub use device_books::DeviceBooks;
pub use labels::{MAX_TAGS, tags as checked_tags};
pub use metrics::{LOG_LINES_DROPPED, METRICS_CONTENT_TYPE};
pub use operation::Operation;
pub use outcome::Outcome;
pub use pending::{Deferral, PendingBooking};
pub use quota::Budget;
pub use reports::{Estimates, SchedulerStats, StepStats};
pub use reservation::PromptSize;
pub use settings::{Deployment, Settings, Terms};
pub use status::{ModelStatus, Status};
pub use traces::TRACE_HEADERS;
pub use tracker::{ChoiceUsage, Origin, RequestTracker};
