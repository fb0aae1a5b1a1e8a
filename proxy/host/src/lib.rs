//! What the program needs from its host: a log, signals, ports and limits. A host that misbehaves
//! gives an error or a dropped log line, and never ends the process.

pub mod limits;
pub mod logs;
pub mod ports;
pub mod signals;
